const seconds = (kernels) => sum(kernels, (kernel) => kernel.seconds);
const count = (kernels) => sum(kernels, (kernel) => kernel.ids.length);
const times = (number) => (number > 1 ? tag("span", {class: "faint"}, ` \u00d7${number}`) : "");
const sourceLines = (sources) =>
    sources.map(([line, whole, operators]) =>
        tag(
            "div",
            {title: whole},
            tag("code", {}, line),
            tag("span", {class: "faint"}, line ? ` \u2192 ${operators}` : operators),
        ),
    );

function kernelDetails(kernel) {
    const code = report.strings[kernel.code];
    const part = (title, content) => (content.length ? [tag("h3", {}, title), ...content] : []);
    return [
        ...part("Submodules", kernel.modules.length ? [kernel.modules.join(", ")] : []),
        ...part("Source lines and their operators", sourceLines(kernel.sources)),
        ...part(
            "Why it is not fused with what it reads",
            kernel.unfused.map(([id, why]) => tag("div", {}, tag("b", {}, id), `: ${why}`)),
        ),
        ...part(
            "Counts",
            kernel.counts.map((line) => tag("div", {}, line)),
        ),
        ...part("Tiles", kernel.tiles ? [tag("pre", {}, kernel.tiles)] : []),
        ...part("The same work", kernel.ids.length > 1 ? [kernel.ids.join(", ")] : []),
        ...part(
            kernel.launches > 1 ? `Generated code, in ${kernel.launches} launches` : "Generated code",
            code ? [tag("pre", {}, code)] : [],
        ),
    ];
}

function kernelTable(kernels, total) {
    const numeric = (title, width, value, cell) => ({title, width, class: "number", rank: (k) => -value(k), cell});
    const columns = [
        {
            title: "Kernel",
            width: "84px",
            rank: (k) => Number(k.ids[0].slice(1)),
            cell: (k) => [k.ids[0], times(k.ids.length)],
        },
        {
            title: "Work",
            cell: (k) => [
                tag("span", {class: `clipped ${k.kind}`, title: k.operators}, k.title),
                tag("code", {class: "clipped faint"}, k.sources.map(([line]) => line).join("  |  ")),
            ],
        },
        numeric(
            "Moved",
            "76px",
            (k) => k.bytes * k.ids.length,
            (k) => size(k.bytes * k.ids.length),
        ),
        numeric(
            "Time",
            "90px",
            (k) => k.seconds,
            (k) => (k.launches ? [time(k.seconds), bar(k.seconds / total, k.kind)] : "once"),
        ),
        numeric(
            "Of the floor",
            "90px",
            (k) => k.floorShare,
            (k) => (k.launches ? [percent(k.floorShare), tag("div", {class: "faint"}, k.floor)] : ""),
        ),
    ];
    const counted = (title, value, text) => numeric(title, "96px", value, (k) => (value(k) ? text(value(k)) : ""));
    const counts = [
        counted("Launches", (k) => k.launches * k.ids.length, String),
        counted("Registers", (k) => k.registers, String),
        counted("Sector use", (k) => k.sectorUse, percent),
    ];
    if (!report.bandwidth) columns.splice(3, 2, ...counts);
    const costliest = columns[report.bandwidth ? 3 : 2];
    const sortedBy = kernels.length > ROWS_AT_FIRST ? costliest : columns[0];
    return table(columns, kernels, {details: kernelDetails, sortedBy});
}

function kernels() {
    const tables = tag("div", {});

    function draw() {
        const wanted = filter.value.toLowerCase();
        const matches = (k) =>
            [k.ids, k.name, k.modules, k.operators, k.sources].join(" ").toLowerCase().includes(wanted);
        tables.replaceChildren(
            ...[
                ["Forward", report.forward],
                ["Backward", report.backward],
            ]
                .filter(([, all]) => all.length)
                .flatMap(([title, all]) => [tag("h2", {}, title), kernelTable(all.filter(matches), seconds(all))]),
        );
    }

    const hint = "Filter by submodule, operator or line";
    const filter = tag("input", {type: "search", placeholder: hint, "aria-label": hint, input: draw});
    draw();
    return [
        faint(
            "Select a kernel for its source lines, its code and why it is not fused further. Equal kernels share a row. " +
                (report.bandwidth ? "The floor is the longer of copying its bytes and of its arithmetic at the peak." : ""),
        ),
        legend({generated: "generated", library: "library call", pytorch: "PyTorch's own"}),
        filter,
        tables,
    ];
}

function memory() {
    const saved = [
        {title: "Tensor", cell: (t) => [t.name, t.kernel ? ` (${t.kernel})` : "", times(t.count)]},
        {title: "Kind", width: "110px", cell: (t) => t.kind},
        {title: "Type", width: "240px", cell: (t) => tag("code", {}, t.type)},
        {
            title: "Size",
            width: "110px",
            class: "number",
            cell: (t) => [size(t.bytes * t.count), bar((t.bytes * t.count) / report.savedBytes, "generated")],
        },
    ];
    const recomputed = [
        {title: "Work", width: "30%", cell: (r) => [r.work, times(r.count)]},
        {title: "In", cell: (r) => sourceLines(r.sources)},
    ];
    return [
        tag("h2", {}, "Saved for the backward pass, besides parameters"),
        report.saved.length ? table(saved, report.saved) : faint("Nothing."),
        tag("h2", {}, "Recomputed in the backward pass"),
        report.recomputed.length ? table(recomputed, report.recomputed) : faint("Nothing."),
    ];
}

function fallbacks() {
    const column = {title: "Runs in PyTorch", cell: (text) => tag("code", {style: "white-space: pre-wrap"}, text)};
    return [
        report.fallbacks.length ? table([column], report.fallbacks) : faint("Nothing falls back to PyTorch."),
        ...(report.unrolled.length ? [table([{...column, title: "Unrolled loops"}], report.unrolled)] : []),
    ];
}

function compiling() {
    const total = sum(report.stages, ([, taken]) => taken);
    return [
        table(
            [
                {title: "Stage", cell: ([name]) => name},
                {
                    title: "Time",
                    width: "50%",
                    class: "number",
                    cell: ([, taken]) => [time(taken), bar(taken / total, "generated")],
                },
            ],
            report.stages,
        ),
    ];
}

function page() {
    const total = (title, value, note) =>
        tag("div", {}, title, tag("b", {}, value), tag("span", {class: "faint"}, note));
    const launches = (number) => `${number} launch${number === 1 ? "" : "es"}`;
    const cost = (all) => (report.bandwidth ? time(seconds(all)) : launches(sum(all, (k) => k.launches * k.ids.length)));
    const ofPass = (title, all) => total(title, cost(all), plural(count(all), "kernel"));
    const totals = [
        ofPass("Forward", report.forward),
        report.backward.length ? ofPass("Backward", report.backward) : null,
        report.backward.length
            ? total(
                  "Saved",
                  size(report.savedBytes),
                  plural(
                      sum(report.saved, (t) => t.count),
                      "tensor",
                  ),
              )
            : null,
        total("Fallbacks", report.fallbacks.length, "to PyTorch"),
        total("Compiling", time(sum(report.stages, ([, taken]) => taken)), plural(report.stages.length, "stage")),
    ];
    const tabs = {
        Kernels: kernels,
        Roofline: roofline,
        Memory: memory,
        Graphs: graphs,
        Fallbacks: fallbacks,
        Compiling: compiling,
    };
    const sections = Object.entries(tabs).map(([name, make]) =>
        tag("section", {id: `${name.toLowerCase()}-tab`}, make()),
    );
    const choices = Object.keys(tabs).map((name, chosen) => [
        name,
        () =>
            sections.forEach((section, at) => {
                section.hidden = at !== chosen;
            }),
    ]);
    const asked = Object.keys(tabs).findIndex((name) => `#${name.toLowerCase()}` === location.hash);
    const first = asked >= 0 ? asked : Object.keys(tabs).indexOf(report.forward.length ? "Kernels" : "Fallbacks");
    return [
        tag("h1", {}, report.name),
        faint(`on ${report.device}`),
        tag("div", {class: "totals"}, totals),
        tag("nav", {}, chooser(choices, first)),
        ...sections,
    ];
}

document.body.append(...page());
