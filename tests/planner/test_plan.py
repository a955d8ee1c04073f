"""What the planner chooses for stated hardware, and what `stagerun plan` says of it."""

import functools
import itertools
import re

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.cli.main import main as stagerun
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.skeleton import meta_model
from stagerun.planner import memory, survey
from stagerun.planner.cluster import GB, Cluster, Device, Link
from stagerun.planner.cost_model import profile
from stagerun.planner.layout import Layout
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload
from stagerun.spec.job import unflatten
from stagerun.spec.load import load_job

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16"}
LORA = "model.lora.rank=16"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.config("llama", **LLAMA_8B).save_pretrained(folder := tmp_path_factory.mktemp("8b"))
    return folder


@pytest.fixture
def plan(model, capsys):
    def run(*words):
        try:
            status = stagerun(["plan", f"--model={model}", *words])
        except SystemExit as ending:
            if (status := ending.code) != 1:
                raise
        output = capsys.readouterr().out
        assert bool(status) == ("does not fit" in output), output
        return output

    return run


def table(output):
    """For each place in the pipeline: its ranks, its peak, its count of layers, and the line."""
    found = []
    for line in re.findall(r"^ *[\d,]+  .* [\d.]+  (?:embedding|layer).*", output, re.MULTILINE):
        spans = re.findall(r"layers? (\d+)(?:-(\d+))?", line)
        layers = sum(int(last or first) - int(first) + 1 for first, last in spans)
        found.append(
            (line.split()[0], float(re.search(r"([\d.]+)  (embedding|layer)", line)[1]), layers, line)
        )
    return found


def rate(output):
    return float(re.search(r"about ([\d,.]+) tokens/s", output)[1].replace(",", ""))


def test_named_cards_get_layers_by_their_speed_and_the_job_gets_its_hours(plan):
    output = plan("--gpus=2x4090,1x3090", LORA, "train.steps=1000")
    layers = {ranks: count for ranks, _, count, _ in table(output)}
    assert layers["2"] < 0.6 * min(layers["0"], layers["1"]) and sum(layers.values()) == 32
    hours = float(re.search(r"or ([\d.]+) hours for the job's 16,384,000 tokens", output)[1])
    assert hours == pytest.approx(16_384_000 / rate(output) / 3600, rel=0.1)
    # A token takes two passes through 7.5B weights, and the three cards peak at 401 TFLOP/s.
    assert 0.25 < rate(output) * 4 * 7.5e9 / 401e12 < 0.6


def test_a_document_beyond_one_card_is_divided_and_no_other_is(plan):
    assert "parallel.cp" not in plan("--gpus=8x4090", LORA)
    output = plan("--gpus=8x4090", LORA, "data.micro_tokens=131072")
    assert "parallel.cp=4" in output and "Around attention" in output and "This fits" in output


@pytest.mark.slow
def test_a_layer_beyond_one_card_has_its_experts_divided(plan, tmp_path):
    transformers.DeepseekV3Config(num_hidden_layers=6, dtype="bfloat16").save_pretrained(tmp_path)
    words = [f"--model={tmp_path}", "--gpus=16xH100", "parallel.pp=2"]
    assert "does not fit" in plan(*words, "parallel.ep=1")
    assert re.search(r"parallel\.ep=\d.*To the experts and back.*This fits", plan(*words), re.DOTALL)


def test_a_division_is_chosen_over_offloading_only_where_it_is_faster(plan, tmp_path):
    sizes = {"num_hidden_layers": 2, "first_k_dense_replace": 0, "n_routed_experts": 128}
    transformers.DeepseekV3Config(**sizes, dtype="bfloat16").save_pretrained(tmp_path)
    words = [f"--model={tmp_path}", "--gpus=8xH100", "train.microbatches=64"]
    assert re.search("offloads optimizer.*This fits", plan(*words, "parallel.ep=1"), re.DOTALL)
    assert "parallel.ep=" in (output := plan(*words)) and "offloads" not in output
    assert "parallel.ep=" not in plan(*words, "parallel.link_mbit=1000", "train.microbatches=256")


def test_offloaded_experts_take_as_long_to_fetch_whether_or_not_they_are_divided(plan, tmp_path):
    transformers.DeepseekV3Config(num_hidden_layers=4, first_k_dense_replace=0).save_pretrained(tmp_path)
    words = [f"--model={tmp_path}", "--gpus=2xH200", "--infer", "parallel.pp=1", "parallel.offload=weights"]
    whole, halved = (tokens_a_second(plan(*words, f"parallel.ep={it}")) for it in (1, 2))
    assert halved / whole == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("words", [["--gpus=37x4090"], ["--gpus=32x4090", "data.micro_tokens=131072"]])
def test_advice_to_shard_can_be_followed(plan, words):
    keys = re.search(r"The smallest change that fits these ranks.*: (.*shard=true)\.", plan(*words))[1]
    assert "This fits" in plan(*words, *keys.split())


def tokens_a_second(output):
    return int(re.search(r"about ([\d,]+) tokens/s", output)[1].replace(",", ""))


def test_attention_counts_in_long_documents_and_not_past_a_window(plan, tmp_path):
    def rate(tokens, window):
        transformers.MistralConfig(sliding_window=window, num_hidden_layers=8).save_pretrained(tmp_path)
        return tokens_a_second(
            plan(f"--model={tmp_path}", "--gpus=B200", LORA, f"data.micro_tokens={tokens}")
        )

    short = rate(2048, None)
    # By hand: attention's 3.5 passes of 63k by 4,096, beside 2 passes of a layer's 1.35 times 218M.
    assert short / rate(65536, None) == pytest.approx(2.45, rel=0.1)
    assert rate(65536, 1024) == short


def test_cards_may_be_typed_in_any_usual_way(plan):
    assert plan("--gpus=2 X RTX 4090, rtx-3090,", LORA) == plan("--gpus=4090,4090,1x3090", LORA)


def test_bounds_of_2_to_1_to_1_hold_what_three_of_the_smallest_cannot(plan):
    words = ["-j3", "device=cuda", LORA, "parallel.offload=none"]
    assert "does not fit" in plan(*words, "parallel.memory_gb=8")
    output = plan(*words, "parallel.memory_gb=8,16,8")
    assert "This fits" in output
    assert all(peak <= (16 if ranks == "1" else 8) for ranks, peak, *_ in table(output))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_drawing_a_random_layer_counts_only_where_it_is_the_peak(plan, precision):
    words = ["-j4", "device=cpu", LORA, "model.quantize=nf4", "model.init=random", "data.micro_tokens=128"]
    output = plan(*words, "train.microbatches=4", f"model.precision={precision}", "parallel.memory_gb=3.5")
    assert "This fits" in output


def test_memory_options_come_cheapest_first_and_no_more_than_it_takes(plan):
    seen = []
    for size in (80, 20, 12, 6):
        output = plan("-j2", "device=cuda", LORA, f"parallel.memory_gb={size}")
        assert "This fits" in output and all(peak <= size for _, peak, *_ in table(output))
        seen.append((sum(map(int, re.findall(r"recomputes (\d+)", output))), "offloads" in output))
    assert seen[0] == (0, False) and 0 < seen[1][0] < seen[2][0]
    assert [offloads for _, offloads in seen] == [False, False, False, True]


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ([LORA, "parallel.memory_gb=12", "parallel.recompute=false", "parallel.offload=none"], "recompute"),
        (["parallel.memory_gb=60", "device=cpu", "model.precision=bf16"], "adamw_8bit"),
        (["parallel.memory_gb=12"], "model.lora.rank=16"),
        ([LORA, "parallel.memory_gb=6", "device=cpu", "data.micro_tokens=256"], "model.quantize=nf4"),
    ],
)
def test_the_change_that_a_refusal_names_does_fit(plan, words, change):
    words = ["-j2", "device=cuda", *words]
    found = re.search(r"The smallest change that fits these ranks.*?: (.*)\.\n", plan(*words))[1]
    added, _, removed = found.replace(", and ", " ").partition("remove ")
    changed = [word for word in words if word not in removed.split()] + added.split()
    assert change in found and "This fits" in plan(*changed)


def test_a_change_that_needs_offloading_comes_with_one_that_does_not(plan):
    output = plan("--gpus=2x3070")
    assert "these ranks, by offloading: model.lora.rank=16." in output
    faster = re.search(r"Without offloading, which is faster: (.*)\.\n", output)[1].split()
    output = plan("--gpus=2x3070", *faster)
    assert "This fits" in output and "offloads" not in output
    assert "very slow" in plan("--gpus=3070", "--infer", "infer.task=generate")


def test_a_step_of_more_packs_takes_longer_with_an_offloaded_optimizer(plan):
    words = ["--gpus=8xA100", "parallel.offload=optimizer"]
    seconds = [packs * 2048 / rate(plan(*words, f"train.microbatches={packs}")) for packs in (2, 16)]
    assert seconds[0] < seconds[1]


def test_replicas_share_the_link_between_two_nodes(plan):
    output = plan("--gpus=4xH200", "-j2x2", "parallel.pp=2", "parallel.link_mbit=100", LORA)
    # Each of a step's 8 packs is 16 MB, and crosses once each way.
    assert 0.7 < 8 * 16 * 2**20 / (100e6 / 8) / (8 * 2048 / rate(output)) < 1.05


def test_a_slow_link_gets_one_stage_a_rank_and_overlapped_transfers(plan):
    words = ["--gpus=2xA100", "-j2x1", LORA]
    fast, slow = plan(*words), plan(*words, "parallel.link_mbit=1000")
    assert "Schedule: interleaved_1f1b" in fast and "through host memory" not in fast
    assert re.search("Schedule: (eager_1f1b|gpipe)", slow) and "through host memory" in slow
    slower = [plan(*words, "parallel.link_mbit=100", f"parallel.compress={it}") for it in ("none", "int8")]
    assert rate(fast) > rate(slow) > rate(slower[1]) > 1.6 * rate(slower[0])


def test_the_heavier_traffic_stays_inside_the_nodes(plan):
    words = ["--gpus=4xH200", "-j2x2", "parallel.pp=2", "parallel.link_mbit=1000", "train.microbatches=32"]
    assert [ranks for ranks, *_ in table(plan(*words))] == ["0,1", "2,3"]
    # An adapter's gradients are smaller than a step's activations.
    assert [ranks for ranks, *_ in table(plan(*words, LORA))] == ["0,2", "1,3"]


def test_replicas_of_a_stage_are_like_cards(plan):
    output = plan("--gpus=4090,3090,4090,3090", "parallel.pp=2", LORA)
    assert sorted(ranks for ranks, *_ in table(output)) == ["0,2", "1,3"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpus=2x4091"], "'4091' is not one of"),
        (["--gpus=0x4090"], "must be from 1"),
        (["--gpus=,"], "names no card"),
        (["--gpus=2x4090", "-j3"], "2 cards, and -j has 3 ranks"),
        (["-j1x2,1:2x1"], "cannot be elastic"),
        (["-j3", "parallel.memory_gb=3,5"], "has 2 numbers, and the job has 3 ranks"),
        (["-j4", "parallel.link_mbit=1,2"], "the link from each rank to the next"),
        (["parallel.memory_gb=24GB"], "with no unit"),
        (["parallel.tflops=1,0"], "greater than 0"),
        (["parallel.link_mbit=100"], "give --gpus or parallel.tflops too"),
        (["parallel.offload=true"], "Give none, or any of activations,optimizer,weights"),
        (["parallel.offload=weights"], "is for frozen weights"),
    ],
)
def test_hardware_that_cannot_be_is_refused(plan, words, message):
    with pytest.raises(SystemExit, match=message):
        plan(*words)


def test_a_job_file_may_give_lists_and_one_number_stays_a_number(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "parallel: {memory_gb: [24, 12.0, 12], tflops: 71, offload: [Optimizer, activations]}"
    )
    keys = load_job("train", config=str(file), model="m", data="d").parallel
    assert (keys.memory_gb, keys.tflops, keys.offload) == ("24,12,12", 71.0, "activations,optimizer")


@functools.cache
def small_workload(ranks, replicas):
    job = unflatten({"data.micro_tokens": 4096})
    whole = meta_model(tiny.config("llama", **LLAMA_8B | {"num_hidden_layers": 9}), torch.bfloat16)
    return Workload(
        profile(Tuning(whole, frozenset(dict(whole.named_parameters()))), job, True, 1.0, None, 2, True),
        job,
        True,
        ranks,
        replicas,
    )


@settings(max_examples=40)
@given(st.data(), st.integers(1, 3), st.integers(1, 2))
def test_any_chosen_layout_is_whole_and_recomputes_no_layer_too_many(data, ranks, replicas):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    count = ranks * replicas
    devices = [
        Device("", True, rank // 2, one_of(12, 24, 48) * GB, flops=one_of(4e13, 1e14))
        for rank in range(count)
    ]
    links = {pair: Link(one_of(1e7, 1e10)) for pair in itertools.pairwise(range(count))}
    planner = Planner(small_workload(ranks, replicas), Cluster(devices, links, one_of(False, True)))
    layout = planner.choose()
    assert all(layout.cut) and list(itertools.chain(*layout.cut)) == list(range(9))
    assert sorted(it for rank in range(ranks) for it in layout.replicas_of(rank, replicas)) == [*range(count)]
    assert Layout.from_json(layout.to_json(), layout.cut).to_json() == layout.to_json()
    for rank, options in enumerate(layout.memory_options if planner.fits(layout) else ()):
        assert all(
            planner.peak(layout, rank) <= devices[it].capacity for it in layout.replicas_of(rank, replicas)
        )
        if options.recomputed and "activations" not in options.offload:
            device, fewer = planner.device(layout, rank), options._replace(recomputed=options.recomputed - 1)
            assert memory.overflow(memory.estimate(planner.work, layout, rank, device, fewer), device)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=9))
def test_links_are_measured_in_few_rounds_with_no_rank_twice(sizes):
    nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
    rounds = survey.rounds_of_pairs(nodes)
    assert len(rounds) <= 9 and all(len(set(itertools.chain(*it))) == 2 * len(it) for it in rounds)
    assert set(itertools.pairwise(range(len(nodes)))) <= set(itertools.chain(*rounds))


def test_rates_within_the_noise_count_as_equal():
    assert survey.evened([100, 50, 94, 52]) == [97, 51, 97, 51]


def test_the_plan_counts_the_epochs_that_the_job_would_choose(llama, data, capsys):
    def tokens(*words):
        stagerun(["plan", f"--model={llama}", f"--data={data}", "-j1x1", "parallel.tflops=1", *words])
        return int(re.search(r"the job's ([\d,]+) tokens", capsys.readouterr().out)[1].replace(",", ""))

    assert tokens() == 3 * tokens("train.epochs=1")
