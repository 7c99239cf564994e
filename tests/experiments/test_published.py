"""The figures on the results pages follow from the rows that are committed beside them."""

import json
import pathlib

import numpy as np
from etils import epath

from based_jax import sweeps, theory
from based_jax.comparison import tables
from experiments import language_modeling, rounded_tables, widths

ROOT = pathlib.Path(__file__).parents[2]
NEXT_BEST = "GLA", "gated Taylor", "Gated DeltaNet"
RESULTS = ROOT / "docs" / "results"


def published(name):
    return sweeps.read_rows(epath.Path(RESULTS / f"{name}.jsonl.gz"))


def lines(name):
    return [json.loads(line) for line in (RESULTS / f"{name}.jsonl").read_text().splitlines()]


def point(name, **labels):
    (found,) = (r for r in sweeps.results(published(name)) if labels.items() <= r.labels.items())
    return found


def share(name, score="test_accuracy", **labels):
    return f"{point(name, **labels).spread(score)[0]:.0%}"


def assert_says(page, *phrases):
    text = " ".join((ROOT / page).read_text().split())
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_each_point_has_three_seeds_that_chose_nothing_and_few_are_in_doubt():
    names = "recall_tradeoff feature_maps equal_state language_modeling dna hierarchy"
    names += " rounded_tables state_limits narrow_reads"
    results = [result for name in names.split() for result in sweeps.results(published(name))]
    assert all(len(result.rows) >= 3 and not result.chose_rate for result in results)
    doubtful = [one for one in results if one.rows[0].get("capped") or one.rows[0].get("at_edge")]
    assert len(doubtful) <= len(results) / 10


def test_the_frontier():
    def curve(model):
        results = sweeps.results(published("recall_tradeoff"))
        return [one.spread("test_accuracy") for one in results if one.labels["model"] == model]

    based, mamba, scalar = map(curve, ["BASED, no window", "Mamba", "scalar decay"])
    assert all(ours[1] > theirs[2] for ours, theirs in zip(based, mamba, strict=True))
    cell = "{:.0%} ({:.0%} to {:.0%})".format
    assert_says(
        "docs/findings.md",
        *(" | ".join(cell(*spread) for spread in one) for one in (based, mamba, scalar)),
        f"H3 levels off at {share('recall_tradeoff', model='H3')}",
        f"Hyena, at {share('recall_tradeoff', model='Hyena')}",
    )


def test_feature_maps_and_update_rules():
    def gets(model):
        return share("feature_maps", "test_sets.-1.accuracy", model=model)

    taylor = gets("Taylor, d' = 6")
    assert_says(
        "docs/findings.md",
        f"It gets {taylor}, against",
        *(f"{gets(name)} for {name}" for name in ("PosELU", "Square")),
        *(f"{name} {share('equal_state', model=name)}" for name in NEXT_BEST),
        f"with {share('equal_state', model='scalar decay')} over both",
        f"PosELU, gets {share('equal_state', model='plain linear')}",
        f"Log-linear attention gets {share('equal_state', model='log-linear')}",
    )


def test_table_1(tmp_path):
    language_modeling.draw(published("language_modeling"), epath.Path(tmp_path))
    for name in "table1.md", "table6.md":
        table = (tmp_path / name).read_text().splitlines()[2:]
        assert_says("docs/findings.md", *(" | ".join(x.split(" | ")[:6]) for x in table))

    def gap(score):
        pair = (point("language_modeling", table=1, model=m) for m in ("BASED", "Transformer++"))
        return np.subtract(*(np.log(one.scores(score)).mean() for one in pair))

    slice_share = published("language_modeling")[0]["test"]["slice_share"]
    part = slice_share * gap("test_slice_perplexity") / gap("test_perplexity")
    ratio = np.exp(gap("test_slice_perplexity"))
    based, mamba = (point("language_modeling", table=1, model=m) for m in ("BASED", "Mamba"))
    assert max(based.scores("test_slice_perplexity")) < min(mamba.scores("test_slice_perplexity"))
    assert_says("docs/findings.md", f"{part:.0%} of the gap", f"{ratio:.1f} times the")
    assert_says("docs/findings.md", f"{part:.0%} of its lead")


def test_the_hierarchy():
    small = point("hierarchy", question="stand-ins", layout="RRR")
    _, least, most = small.spread("test_sets.0.by_step.2")

    def row(mixer):
        tasks = "evaluation", "permutation", "two_sum"
        cells = (share("state_limits", task=task, mixer=mixer) for task in tasks)
        return " | ".join([mixer.capitalize(), *cells])

    def two_hops(state, size):
        return share(
            "narrow_reads", "test_sets.0.by_step.1", model=f"FRR, {state} state", size=size
        )

    assert_says(
        "docs/hierarchy.md",
        f"between {least:.0%} and {most:.0%}",
        *map(row, ["full", "linear", "log-linear", "sparse"]),
        f"with {two_hops('small', 4)} and {two_hops('small', 8)}",
        f"get {two_hops('large', 8)} on the larger",
    )


def test_rounded_tables():
    tasks, means = {task.kind: task for task in rounded_tables.tasks(8)}, []
    for result in sweeps.results(published("rounded_tables")):
        mean, least, most = result.spread("test_accuracy")
        task, bits = tasks[result.labels["task"]], result.labels["bits"]
        assert most <= theory.best_accuracy(task, bits)
        assert (least > 0.99) == (bits > 1.9 * theory.table_bits(task))
        means.append(f"{mean:.0%}")
    phrases = f"{means[1]} on evaluation and {means[6]} on", f"gets {means[2]} and {means[7]},"
    assert_says("docs/hierarchy.md", *phrases)


def test_dna():
    stored = json.loads((RESULTS / "dna.json").read_text())
    phrases = [f"order {stored['markov_order']},", f"| {stored['markov_perplexity']:.3f} |"]
    for result in sweeps.results(published("dna")):
        own = (row for row in stored["classifiers"] if row["preset"] == result.labels["preset"])
        right = [100 * row["accuracy"] for row in own]
        perplexity = "{:.3f} ({:.3f} to {:.3f})".format(*result.spread("test_perplexity"))
        accuracy = f"{np.mean(right):.1f} ({min(right):.1f} to {max(right):.1f})"
        phrases.append(f"{result.rows[0]['parameters']:,} | {perplexity} | {accuracy} |")
    assert_says("docs/findings.md", *phrases)


def test_the_linearised_model():
    def part(name, **labels):
        wanted = {"part": name, **labels}
        return [row for row in lines("linearizing") if wanted.items() <= row.items()]

    def recall(row):
        mean, low, high = (100 * row[key] for key in ("recall", "recall_low", "recall_high"))
        return f"{mean:.1f} ({low:.0f} to {high:.0f})"

    teacher, tuned, window, joined, cut = part("default")
    assert joined["recall"] >= window["recall_low"]
    weights = json.loads((RESULTS / "needle_weights.json").read_text())["rows"]
    assert_says(
        "docs/linearizing.md",
        f"{tuned['perplexity']:.2f} | {tuned['other_perplexity']:.2f}",
        *(
            f"{recall(row)} | {row['perplexity']:.2f} | {row['other_perplexity']:.2f}"
            for row in (teacher, window, joined)
        ),
        *(f"{recall(row)} | {row['perplexity']:,.2f} |" for row in (cut, *part("equal state"))),
        *map(recall, part("cause") + part("choice")),
        *(f"{100 * row['needle_weight']:.3f}% | {row['error']:.3f}" for row in weights),
    )
    smaller = teacher["full"] * 2048 / (window["full"] * 2048 + (30 - window["full"]) * (256 + 4))
    kept = f"keeps {window['recall'] / teacher['recall']:.0%} of its recall"
    assert_says("README.md", kept, f"state is {smaller:.1f} times smaller")


def test_widths_and_the_ladder():
    curves = widths.curves(published("widths"))

    def best(mode, model):
        narrow, wide = (min(curves[mode, model][w].items(), key=lambda x: x[1]) for w in (16, 128))
        return f"{narrow[0]} to {wide[0]}"

    flat = curves["base_width", "Gated DeltaNet"][128]
    (predicted,) = json.loads((RESULTS / "ladder.json").read_text())["predictions"]
    assert_says(
        "docs/sweeps.md",
        *(f"| {m} | {best('base_width', m)} | {best('plain', m)} |" for m in widths.MODELS),
        f"costs it {flat[0.08] - min(flat.values()):.3f} nats",
        f"a loss of {predicted['loss']:.3f} for width {predicted['width']}",
        f"reached {predicted['measured']:.3f}, so the error was {predicted['error']:.1%}",
    )


def test_the_comparison():
    cells = tables.cells(json.loads((RESULTS / "comparison.json").read_text()))
    assert_says("docs/compare.md", *(" | ".join(row[2:]) for row in cells if row[1] == "1×"))


def test_the_readmes_decoding():
    def step(name, batch):
        wanted = {"benchmark": "models", "phase": "decode", "name": name, "batch": batch}
        (row,) = (row for row in lines("throughput") if wanted.items() <= row.items())
        return row["steady_s"]

    few, many = (step("Transformer++", batch) / step("BASED", batch) for batch in (8, 32))
    assert_says(
        "README.md", f"{few:.1f} times as fast at batch 8, and {many:.1f} times at batch 32"
    )
