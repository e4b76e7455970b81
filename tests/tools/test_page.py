"""The report's page, as text and in a browser."""

import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
import urllib.parse

import pytest
import torch
from torch import nn

from sdfg_opt import explain
from tests.support.harness import optimized

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!-- $data & é \x1b[31m"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_browser = pytest.mark.skipif(BROWSER is None, reason="neither Chromium nor Chrome is on PATH")


@pytest.fixture(scope="module")
def report():
    """The names of the class and of a hook, and a source line, all try to be markup."""

    def forward(self, x):
        return x * torch.tanh(x)  # </script><img src=x onerror="document.title='broken'">

    module = optimized(type(HOSTILE, (nn.Module,), {"forward": forward})())
    module.append_post_onnx_hook(HOSTILE, lambda _: None)
    return explain(module, torch.randn(4, 8, requires_grad=True))


def test_the_page_is_small_offline_and_escaped(report):
    page = report.to_html()
    assert page.isascii() and len(page) < 100_000
    assert "<img" not in page and "<!--" not in page and page.count("</script>") == 2
    assert re.findall(r"https?://[^\"' ]+", page) == ["http://www.w3.org/2000/svg"], "a name, which is never fetched"
    assert "default-src 'none'" in page
    assert "\x1b" not in str(report)


def test_a_notebook_gets_the_same_page_in_a_frame(report):
    (inner,) = re.fullmatch(
        r'<iframe sandbox="allow-scripts" [^<>]*srcdoc="([^"<>]*)"></iframe>', report._repr_html_()
    ).groups()
    assert html.unescape(inner) == report.to_html()


def evaluated(page, script, folder):
    """What a function body returns when it runs at the end of the page."""
    probe = f"""<script>addEventListener("load", () => {{
        const all = (selector) => [...document.querySelectorAll(selector)];
        const texts = (selector) => all(selector).map((node) => node.textContent);
        const press = (selector, text) => all(selector).find((node) => node.textContent.startsWith(text)).click();
        let result;
        try {{ result = (() => {{ {script} }})(); }} catch (error) {{ result = String(error); }}
        document.body.replaceChildren("result:" + encodeURIComponent(JSON.stringify(result)));
    }});</script></body>"""
    (folder / "page.html").write_text(page.replace("</body>", probe))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom window-size=1200,900" + " no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    done = subprocess.run([*command, (folder / "page.html").as_uri()], capture_output=True, text=True, timeout=120)
    found = re.search(r"<body>result:([^<\s]*)", done.stdout)
    assert found, done.stderr
    return json.loads(urllib.parse.unquote(found[1]))


@needs_browser
def test_in_a_browser(report, tmp_path):
    script = """
        const seen = {heading: texts("h1"), images: all("img").length, title: document.title};
        seen.details = texts("#kernels-tab tr.details");
        press("nav button", "Roofline");
        seen.shown = all("section").filter((section) => section.offsetHeight).map((section) => section.id);
        seen.dots = all(".roofline circle").map((dot) => dot.getBoundingClientRect().width > 0);
        press("nav button", "Graphs");
        seen.stages = texts(".stages .clipped");
        seen.last = texts(".graph .node span");
        press(".stages button", "lowering");
        seen.first = texts(".graph .node span");
        seen.requests = performance.getEntriesByType("resource").length;
        return seen;
    """
    seen = evaluated(report.to_html(), script, tmp_path)
    assert (seen["heading"], seen["images"], seen["requests"]) == ([HOSTILE], 0, 0)
    assert seen["title"] != "broken" and HOSTILE in seen["stages"]
    assert "<img src=x" in seen["details"][0] and report.forward_kernels[0].code in seen["details"][0]
    assert (seen["shown"], seen["dots"]) == (["roofline-tab"], [True, True])
    assert (seen["first"], seen["last"]) == (["Tanh", "Mul"], ["Tanh_Mul"])


def deep(report):
    """As of a model with 500 different kernels in each of 4 layers."""
    (kernel,) = report.forward_kernels
    kernels = [
        dataclasses.replace(
            kernel, id=f"F{at + 1}", name=f"work{at % 500}.", modules=[f"part{at % 500}"], seconds=1e-3 * (1 + at % 500)
        )
        for at in range(2000)
    ]
    return dataclasses.replace(report, forward_kernels=kernels)


def test_a_large_report_stays_short_as_text(report):
    text = str(deep(report))
    assert len(text.splitlines()) < 150
    assert "F500 and 3 like it: part499: Tanh, Mul" in text and "and 1952 faster kernels" in text


@needs_browser
def test_a_large_report_in_a_browser(report, tmp_path):
    script = """
        const rows = () => [...all("#kernels-tab table")[0].querySelectorAll("tr[tabindex] td:first-child")];
        const seen = {first: rows().length, slowest: rows()[0].textContent};
        press("button", "Show all");
        seen.all = rows().length;
        all("input")[0].value = "WORK123.";
        all("input")[0].dispatchEvent(new Event("input"));
        seen.filtered = rows().map((cell) => cell.textContent);
        seen.overflows = document.documentElement.scrollWidth > innerWidth;
        return seen;
    """
    seen = evaluated(deep(report).to_html(), script, tmp_path)
    times = "\N{MULTIPLICATION SIGN}4"
    assert seen == {
        "first": 25,
        "slowest": f"F500 {times}",
        "all": 500,
        "filtered": [f"F124 {times}"],
        "overflows": False,
    }


def test_a_shared_entry_names_the_submodules_of_all_its_kernels(report):
    twins = [dataclasses.replace(report.forward_kernels[0], modules=[name]) for name in ("first", "second")]
    shared = dataclasses.replace(report, forward_kernels=twins)
    assert all("first, second: Tanh, Mul" in text for text in (str(shared), shared.to_html()))
