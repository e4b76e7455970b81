import pytest

from benchmarks.workloads import BiasGelu, Mish
from sdfg_opt import BuildError, HookError, pipeline
from sdfg_opt.toolchain import cpu
from tests.support.harness import assert_matches_eager, kernels_in, leaf, optimized


@pytest.fixture
def builds(monkeypatch, empty_cache_folder):
    """One entry for each run of the pipeline."""
    log, compile_model = [], pipeline.compile_model
    monkeypatch.setattr(pipeline, "compile_model", lambda *args: log.append(args) or compile_model(*args))
    return log


def test_a_hit_needs_neither_the_pipeline_nor_the_compiler_and_still_shows_its_graphs(builds, monkeypatch):
    assert_matches_eager(BiasGelu(5), leaf(3, 5))
    monkeypatch.setenv("PATH", "")
    module = assert_matches_eager(BiasGelu(5), leaf(3, 5))
    assert len(builds) == 1
    assert [len(kernels_in(sdfg)) for sdfg in (module.sdfg, module.forward_sdfg, module.backward_sdfg)] == [1, 1, 1]


def test_the_key_holds_the_code_the_hooks_and_the_processor(builds, monkeypatch):
    assert_matches_eager(lambda x: x * 2, leaf(3))
    assert_matches_eager(lambda x: x * 2.0000002, leaf(3))
    assert_matches_eager(lambda x: x * 2, leaf(3), auto_optimize=False)
    features = cpu.features()
    monkeypatch.setattr(cpu, "features", lambda: features | {"another"})
    assert_matches_eager(lambda x: x * 2, leaf(3))
    assert len(builds) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data.replace(b"cache 1", b"cache 2", 1)],
    ids=["truncated", "empty", "another format"],
)
def test_a_damaged_entry_is_built_again(damage, builds, empty_cache_folder):
    assert_matches_eager(Mish(), leaf(3))
    for entry in empty_cache_folder.glob("*.build"):
        entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_matches_eager(Mish(), leaf(3))
    assert len(builds) == 2


def test_a_folder_that_cannot_be_made_only_costs_time(empty_cache_folder):
    empty_cache_folder.write_text("a file")
    assert_matches_eager(Mish(), leaf(3))


def test_nothing_is_written_to_the_working_directory(empty_cache_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_matches_eager(Mish(), leaf(3))
    assert list(tmp_path.iterdir()) == [empty_cache_folder]


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", r"no C\+\+ compiler"), ("false", "failed")])
def test_a_missing_or_failing_compiler_is_named_and_the_module_stays_usable(
    compiler, cause, empty_cache_folder, monkeypatch
):
    module = optimized(Mish())
    with monkeypatch.context() as patch, pytest.raises(BuildError, match=f"(?s){cause}.*CXX") as caught:
        patch.setenv("CXX", compiler)
        module(leaf(3))
    assert compiler in str(caught.value) and not isinstance(caught.value, HookError)
    assert_matches_eager(module, leaf(3))
