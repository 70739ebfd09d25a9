"""Columns and rows that would mislead a gate are excluded or rejected, and legitimate ones are kept."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from sklearn.metrics import roc_auc_score

from dial_nb import DialError, read_log
from dial_nb.cli.main import main
from dial_nb.logs.leaks import Target, is_recoding
from dial_nb.stats.simulate import simulate_log, simulate_trial

pytestmark = pytest.mark.slow

SEPARATION = 2**0.5 * ndtri(0.95)  # Two unit normals this far apart have an AUC of 0.95


def make_log(row_count=1_200, positive_rate=0.3, seed=0):
    """A log in which half of the steps trigger at random, and every row has a label."""
    rng = np.random.default_rng(seed)
    gain = rng.normal(ndtri(positive_rate), 1, row_count)
    columns = {"episode": np.arange(row_count) // 4, "step": np.arange(row_count) % 4}
    columns |= {"entropy": gain + rng.normal(0, 2, row_count), "evidence": rng.integers(0, 5, row_count)}
    return pd.DataFrame(columns | {"triggered": rng.integers(0, 2, row_count), "utility": 1 * (gain > 0), "gain": gain})


def draw_noise(values, scale):
    return np.random.default_rng(1).normal(0, scale, len(values))


def flip_rows(values, fraction):
    return values.where(np.random.default_rng(2).random(len(values)) >= fraction, 1 - values)


LOG, TRIAL = make_log(), simulate_trial(800, steps=3)
BINARY_RECODINGS = {
    "copy": lambda values: values,
    "rescaled": lambda values: 7 - 100 * values,
    "huge": lambda values: 1e300 * values,
    "flipped": lambda values: flip_rows(values, 0.01),
    "noisy": lambda values: values + draw_noise(values, 0.03),
    "flipped and noisy": lambda values: flip_rows(values, 0.01) + draw_noise(values, 0.02),
    "text": lambda values: values.map({0: "same", 1: "better"}),
    "flipped text": lambda values: flip_rows(values, 0.01).map({0: "same", 1: "better"}),
    "amount or zero": lambda values: values * np.exp(draw_noise(values, 1)),
    "amount or missing": lambda values: np.exp(draw_noise(values, 1)) * values.where(values == 1),
}


@pytest.mark.parametrize("recoding", BINARY_RECODINGS)
@pytest.mark.parametrize(
    ("frame", "target"),
    [(LOG, "utility"), (LOG, "triggered"), (TRIAL, "outcome"), (TRIAL, "triggered")],
    ids=["label", "trigger flag", "outcome", "trial's trigger flag"],
)
def test_a_recoding_is_excluded(frame, target, recoding):
    frame = frame.assign(extra=BINARY_RECODINGS[recoding](frame[target].astype(int)))
    log = read_log(frame)
    assert log.unused == {"extra": f"a copy of {'the trigger flag' if target == 'triggered' else target}"}
    assert len(log.signals) == 2 and not log.categories and "extra" not in log.steps and "`signals`" in repr(log)


@pytest.mark.parametrize(
    "recode",
    [
        lambda gain: 3 - 40 * gain,
        lambda gain: gain.round(),
        lambda gain: np.exp(3 * gain),
        lambda gain: gain + draw_noise(gain, 0.1),
        lambda gain: gain.mask(gain.index % 100 == 0, -9999),
        lambda gain: gain.where(LOG.triggered == 1),
        lambda gain: pd.cut(gain, [-9, -1, 0, 9], labels=["harmed", "same", "helped"]),
    ],
)
def test_a_recoding_of_gain_is_excluded(recode):
    assert read_log(LOG.assign(extra=recode(LOG.gain))).unused["extra"].startswith("a copy of")


@pytest.mark.parametrize("fill_value", [np.nan, 0])
def test_an_outcome_copied_to_last_rows_does_not_change_the_gains(fill_value):
    is_last = ~TRIAL.episode.duplicated(keep="last")
    assert read_log(TRIAL.assign(score=TRIAL.outcome.where(is_last, fill_value))).steps.equals(read_log(TRIAL).steps)


def test_a_copy_is_detected_with_rare_labels_in_small_logs_and_of_an_unused_outcome():
    rare, small = (frame.drop(columns=["gain", "triggered"]) for frame in (make_log(4_000, 0.02), make_log(40)))
    assert "extra" in read_log(rare.assign(extra=flip_rows(rare.utility, 0.005))).unused
    assert "extra" in read_log(small.assign(extra=small.utility)).unused
    success = LOG.episode * 7 % 3 == 0
    assert read_log(LOG.assign(success=success, score=10 * success)).unused["score"] == "a copy of success"


def test_a_listed_copy_is_used():
    frame = LOG.assign(number=LOG.utility, word=LOG.utility.map({0: "same", 1: "better"}))
    log = read_log(frame, signals=["number", "word"])
    assert (log.signals, log.named_categories) == (["number"], ["word"])
    assert read_log(frame, signals="entropy").unused["word"] == "a copy of utility"


def draw_strong_signals(label, rng):
    latent = SEPARATION * label + rng.normal(0, 1, len(label))
    binary = label ^ (rng.random(len(label)) < 0.05)
    return {"normal": latent, "heavy_tailed": np.exp(2 * latent), "binary": 1.0 * binary}


def test_the_strong_signals_have_an_auc_of_095():
    rng = np.random.default_rng(0)
    label = rng.random(20_000) < 0.3
    for values in draw_strong_signals(label, rng).values():
        assert roc_auc_score(label, values) == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize(
    ("row_count", "positive_rate"), [(20, 0.5), (40, 0.3), (80, 0.3), (200, 0.05), (600, 0.5), (3_000, 0.01)]
)
def test_a_strong_signal_is_kept_unless_it_equals_the_label_on_every_row(row_count, positive_rate):
    rng = np.random.default_rng(0)
    for _ in range(40):
        label = rng.random(row_count) < positive_rate
        for values in draw_strong_signals(label, rng).values():
            assert not is_recoding(pd.Series(values), Target(1.0 * label)) or (values == label).all()


@pytest.mark.parametrize(("row_count", "positive_rate"), [(120, 0.3), (1_200, 0.3), (4_000, 0.02)])
def test_read_log_keeps_strong_signals(row_count, positive_rate):
    frame, rng = make_log(row_count, positive_rate).drop(columns="triggered"), np.random.default_rng(3)
    label = frame.utility == 1
    signals = draw_strong_signals(label, rng) | {"correlated": frame.gain + rng.normal(0, 0.4, row_count)}
    signals["precise"] = label & (np.cumsum(label) % 10 > 0)
    signals["sensitive"] = label | (frame.index % 10 == 0)
    signals["category"] = np.where(signals["binary"], "hard", "easy")
    assert read_log(frame.assign(**signals)).unused == {}


@pytest.mark.parametrize("positive_rate", [0.04, 0.1, 0.9])
def test_a_strong_binary_signal_for_a_rare_class_is_kept(positive_rate):
    rng = np.random.default_rng(0)
    for _ in range(100):
        label = rng.random(900) < positive_rate
        error_rates = np.where(label == (positive_rate < 0.5), 0.09, 0.01)
        assert not is_recoding(pd.Series(1.0 * (label ^ (rng.random(900) < error_rates))), Target(1.0 * label))


@pytest.mark.parametrize("rows", [[0, 1], [0, 2]])
def test_a_copy_with_two_mismatches_in_150_rows_is_excluded(rows):
    label = pd.Series(np.arange(150) % 2.0)
    assert is_recoding(label.mask(label.index.isin(rows), 1 - label), Target(label.to_numpy()))


def test_a_threshold_that_decides_the_label_is_not_a_recoding():
    log = read_log(LOG.drop(columns="gain").assign(utility=LOG.entropy > 1))
    assert log.unused == {} and "entropy predicts utility without error" in repr(log)
    assert "ignore=['entropy']" in repr(log) and "without error" not in repr(read_log(LOG))


def test_a_discrete_column_or_a_wide_gap_that_determines_the_label_is_excluded():
    rng = np.random.default_rng(4)
    columns = {
        "stars": np.where(LOG.utility, rng.integers(4, 6, len(LOG)), rng.integers(1, 4, len(LOG))),
        "status": LOG.utility + 2 * rng.integers(1, 4, len(LOG)),
        "judge": 1 - 0.6 * LOG.utility - rng.uniform(0, 0.4, len(LOG)) * rng.choice([0.01, 1], len(LOG)),
    }
    assert read_log(LOG.assign(**columns)).unused == dict.fromkeys(columns, "a copy of utility")


@pytest.mark.parametrize("thresholds", [[50], [30, 70]])
def test_a_column_that_determines_a_trials_outcome_is_excluded(thresholds):
    rng = np.random.default_rng(4)
    grade, difficulty = rng.uniform(0, 100, (2, 800))[:, TRIAL.episode]
    log = read_log(TRIAL.assign(grade=grade, difficulty=difficulty, outcome=np.digitize(grade, thresholds)))
    assert log.unused == {"grade": "a copy of outcome"}


def test_a_binary_signal_that_a_deployed_gate_follows_is_kept():
    trial = simulate_trial(2_000, trigger_probability=lambda entropy: np.where(entropy > 0.5, 0.99, 0.01))
    log = read_log(trial.assign(is_hard=trial.entropy > 0.5, escalated=trial.triggered))
    assert log.unused == {"escalated": "a copy of the trigger flag"}


@pytest.mark.parametrize("label", ["utility", "gain"])
def test_a_trigger_flag_with_another_name_is_never_a_signal(label):
    frame = LOG[["episode", "entropy"]].assign(used_search=LOG.triggered)
    zeroed = frame.assign(**{label: LOG[label] * LOG.triggered})
    with pytest.raises(DialError, match=r"columns=\{'triggered': 'used_search'\}"):
        read_log(zeroed)
    assert read_log(zeroed, {"triggered": "used_search"}).steps[label].count() == LOG.triggered.sum()
    assert read_log(zeroed, signals="used_search").signals == ["used_search"]
    masked = frame.assign(**{label: LOG[label].where(LOG.triggered == 1)})
    assert read_log(masked).unused == {"used_search": "a copy of the trigger flag"}


@pytest.mark.parametrize(("on_value", "off_value"), [(1, 0), (0, 1), (5, 0), (5, np.nan)])
def test_a_trigger_flag_with_any_two_values_is_rejected(on_value, off_value):
    frame = make_log(positive_rate=0.5)[["episode", "entropy", "utility"]]
    is_triggered = np.random.default_rng(4).random(len(frame)) < 0.3
    frame = frame.assign(utility=frame.utility * is_triggered, extra=np.where(is_triggered, on_value, off_value))
    with pytest.raises(DialError, match=r"columns=\{'triggered': 'extra'\}") as caught:
        read_log(frame)
    assert (f"recode {on_value} as 1" in str(caught.value)) == (on_value != 1)


@pytest.mark.parametrize(("scale", "sentinel"), [(17, -9999), (1.7, -999), (17, 999), (500, -99999)])
def test_a_conventional_sentinel_is_masked_and_a_large_loss_is_kept(scale, sentinel):
    frame = LOG[["episode", "entropy"]].assign(gain=(scale * LOG.gain).mask(LOG.index == 9, -200 * scale))
    log, expected = (read_log(frame.assign(gain=frame.gain.mask(frame.index == 5, v))) for v in (sentinel, np.nan))
    assert log.steps.gain.equals(expected.steps.gain) and log.steps.gain.min() == -200 * scale
    assert f"gain is {sentinel} in 1 step" in repr(log)


def test_heavy_tailed_costs_are_kept():
    cost = pd.Series(np.ceil(100 * np.exp(draw_noise(LOG, 2)))).mask(LOG.index == 0, 999).mask(LOG.index == 1, 9999)
    assert not read_log(LOG.assign(cost=cost, triggered=1)).sentinels


def test_identifiers_are_detected_by_their_values_and_counts_are_kept():
    rng, episode = np.random.default_rng(0), LOG.episode
    identifiers = {
        "ticket": episode + 77,
        "session": episode // 2,
        "shuffled": rng.permutation(300)[episode],
        "serial": rng.integers(1, 50, 300).cumsum()[episode],
        "customer": rng.integers(10**6, 10**7, 300)[episode],
        "request": 5_000 + 3 * LOG.index,
    }
    counts = {"prompt_tokens": rng.integers(50, 4_000, 300)[episode], "hops": rng.integers(0, 40, 300)[episode]}
    counts["context_tokens"] = rng.integers(100, 200_000, len(LOG))
    log = read_log(LOG.assign(**identifiers, **counts, clock=1.7e15 + 1e6 * LOG.index))
    assert log.unused == dict.fromkeys(identifiers, "an identifier") | {"clock": "a time"}
    by_length = LOG.assign(episode=LOG.index, hops=rng.integers(0, 40, len(LOG))).sort_values("hops")
    assert "hops" in read_log(by_length).signals


def apply_rule(frame, is_triggered):
    return frame.assign(triggered=is_triggered, utility=frame.utility.where(is_triggered)).drop(columns="gain")


@pytest.mark.parametrize(
    ("is_triggered", "cause"),
    [
        (LOG.entropy > 1, "entropy"),
        (LOG.entropy.abs() > 2, "entropy"),
        (LOG.evidence < 3, "evidence"),
        ((LOG.entropy > 1) | (LOG.evidence == 0), "entropy,evidence"),
        ((LOG.entropy > 1) | (LOG.index % 200 == 0), "entropy"),
    ],
)
def test_labels_that_a_rule_chose_are_rejected(is_triggered, cause):
    frame = apply_rule(LOG, is_triggered)
    variants = [frame, frame.drop(columns="triggered"), frame.assign(probability=1.0 * is_triggered)]
    for variant in [*variants, frame.assign(probability=0.5)]:
        with pytest.raises(DialError, match=f"A rule on {cause} chose"):
            read_log(variant)
    assert len(read_log(frame[is_triggered]).steps) == is_triggered.sum()


def test_a_rule_on_the_step_index_is_rejected_unless_the_probabilities_record_it():
    frame = apply_rule(LOG, LOG.step > 0)
    with pytest.raises(DialError, match=r"A rule on step chose.*remove the rows outside the rule"):
        read_log(frame)
    assert len(read_log(frame[frame.step > 0]).steps) == 900
    randomized = apply_rule(LOG, (LOG.step > 0) & (LOG.triggered == 1)).assign(probability=0.5 * (LOG.step > 0))
    assert "depends on" not in repr(read_log(randomized))
    trial = TRIAL.assign(step=np.random.default_rng(0).integers(0, 3, len(TRIAL)) + 3 * TRIAL.triggered)
    with pytest.raises(DialError, match="triggers depend on step"):
        read_log(trial)


def test_a_rule_on_an_unlisted_column_is_rejected():
    with pytest.raises(DialError, match="A rule on entropy chose"):
        read_log(apply_rule(LOG, LOG.entropy > 1), signals="evidence")
    randomized = apply_rule(LOG, LOG.triggered == 1).assign(rollout_count=5 * LOG.triggered)
    randomized["entropy"] = LOG.entropy.astype(object).mask(LOG.index == 3, "timeout")
    assert read_log(randomized, signals="evidence").signals == ["evidence"]


def test_a_rule_is_detected_in_a_small_log_and_on_a_category():
    with pytest.raises(DialError, match="A rule on entropy"):
        read_log(apply_rule(LOG, LOG.entropy > 0).head(120))
    frame = LOG.assign(tool=np.array(["edit", "search", "shell"])[LOG.index % 3])
    with pytest.raises(DialError, match="tool is 'edit'"):
        read_log(apply_rule(frame, (frame.tool != "edit") & (frame.triggered == 1)))


def test_random_draws_are_accepted_and_unrecorded_probabilities_are_reported():
    for seed in range(5):
        frame, rng = simulate_log(150, 0.6, dependence=0.9, seed=seed), np.random.default_rng(seed + 10)
        whole_episodes = frame.utility.where(rng.random(150)[frame.episode] < 0.3)
        assert "depends on" not in repr(read_log(frame.assign(utility=whole_episodes)))
    probability = np.where(LOG.entropy > 1, 0.9, 0.1)
    nonuniform = apply_rule(LOG, np.random.default_rng(5).random(len(LOG)) < probability)
    assert "depends on" not in repr(read_log(nonuniform.assign(probability=probability)))
    assert "Which steps have a label depends on entropy" in repr(read_log(nonuniform))


@pytest.mark.parametrize("dropped", [[], ["step"], ["entropy"]])
def test_duplicates_in_a_labelled_log_are_reported_and_dropped(dropped):
    frame = LOG.drop(columns=["gain", *dropped])
    log = read_log(pd.concat([frame, frame.iloc[10:70]]))
    assert log.steps.equals(read_log(frame).steps)
    assert "Left out 60 duplicate rows, such as record 1201, which repeats record 11." in log.notes


@pytest.mark.parametrize("dropped", [[], ["step"]])
def test_duplicates_in_a_trial_are_reported(dropped):
    trial = TRIAL.drop(columns=dropped)
    with pytest.raises(DialError, match="30 duplicate rows"):
        read_log(pd.concat([trial, trial.sample(30, random_state=0)]))


def test_a_few_duplicates_in_a_trial_are_named():
    trial = TRIAL.assign(probability=0.5, triggered=np.random.default_rng(4).integers(0, 2, len(TRIAL)))
    trial = pd.concat([trial, trial.head(12)])
    with pytest.raises(DialError, match=f"12 duplicate rows, such as record {len(TRIAL) + 1}, which repeats record 1"):
        read_log(trial)
    assert "Kept 12 duplicate rows" in repr(read_log(trial.drop(columns="step")))


def test_rows_that_repeat_naturally_are_kept():
    labelled = LOG[["episode", "evidence", "utility"]]
    constant = labelled.assign(evidence=np.random.default_rng(0).random(300)[LOG.episode])
    trial = TRIAL[["episode", "triggered", "probability", "outcome"]].assign(is_hard=TRIAL.entropy > 0.5)
    for frame in (labelled, constant, trial):
        assert frame.duplicated().sum() > 50 and len(read_log(frame).steps) == len(frame)


def test_repeated_episode_ids_are_reported():
    assert "repeats in 100 episodes, such as '0', '1', '2'" in repr(read_log(LOG.assign(episode=LOG.episode % 100)))
    with pytest.raises(DialError, match=r"repeated episode ids: \d+ ids"):
        read_log(TRIAL.assign(episode=TRIAL.episode % 200))


@pytest.mark.parametrize(
    ("frame", "parameter", "option"),
    [
        (
            TRIAL.assign(latency_ms=800 + 2_000 * TRIAL.triggered + draw_noise(TRIAL, 250)),
            "ignore=['latency_ms']",
            "--ignore latency_ms",
        ),
        (
            LOG[["episode", "entropy"]].assign(did_trigger=LOG.triggered, utility=LOG.utility * LOG.triggered),
            "columns={'triggered': 'did_trigger'}",
            "--column triggered=did_trigger",
        ),
    ],
    ids=["measurement after the decision", "trigger flag"],
)
def test_an_error_names_the_parameter_of_the_callers_interface(frame, parameter, option, tmp_path, capsys):
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    assert main(["fit", str(path), "--out", str(tmp_path / "gate.json")]) == 2
    assert option in capsys.readouterr().err
    with pytest.raises(DialError) as caught:
        read_log(path)
    assert parameter in str(caught.value) and option not in str(caught.value)
