"""One unchanged program, in one process and in two real ones."""

import os
import subprocess
import sys

import launched
import pytest
import torch
from torch.testing import assert_close


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, threads = tmp_path_factory.mktemp("parallel"), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = launched.main(folder, folder / "cache of one")
    finally:
        torch.set_num_threads(threads)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", launched.__file__, folder],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return alone, *(torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1))


@pytest.mark.parametrize("training", ["joint", "sequential", "debate"])
def test_two_processes_have_the_gradients_of_one(runs, training):
    one, first, _ = (run[training] for run in runs)
    assert len(one["gradients"]) == 4
    for ours, theirs in zip(first["gradients"], one["gradients"], strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert first["losses"][0] == pytest.approx(one["losses"][0], rel=1e-4)


@pytest.mark.parametrize("training", ["joint", "sequential", "finetuned", "debate"])
def test_both_processes_end_with_one_model(runs, training):
    _, first, second = (run[training] for run in runs)
    assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert first["losses"] == second["losses"]


def test_an_odd_test_set_is_shared_out_and_gives_exactly_the_same_metrics(runs):
    one, first, second = runs
    assert one["scores"] == first["scores"] == second["scores"] and one["scores"]["size"] == 249
    assert first["read"] + second["read"] == one["read"] == 249 and second["read"] > 80
    assert first["debate scores"] == second["debate scores"]
    assert first["alone"] == one["scores"]["accuracy"]


def test_only_the_first_writes_and_the_other_can_load_at_once(runs):
    _, first, second = runs
    assert first["writes"] > 0 and second["writes"] == 0
    assert_close(second["saved"], second["joint"]["weights"], rtol=0, atol=0)


def test_one_processs_error_is_raised_in_both(runs):
    assert [run["error"] for run in runs] == ["a broken image"] * 3


@pytest.mark.parametrize("result", ["audit", "repair", "comparison"])
def test_two_processes_give_the_result_of_one(runs, result):
    assert runs[0][result] == runs[1][result] == runs[2][result]


def test_two_processes_fine_tune_a_repair_as_one_does(runs):
    for run in runs[1:]:
        assert_close(run["fine-tuned repair"], runs[0]["fine-tuned repair"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("wrapped", ["model", "searching", "loss", "every term"])
def test_a_users_own_loop_under_ddp_has_the_losses_of_one_process(runs, wrapped):
    (alone, _), (shared, first), (_, second) = (run["own loops"][wrapped] for run in runs)
    assert_close(first, second, rtol=0, atol=0)
    # RandInt and the swap term draw at random, and other numbers in each process.
    assert_close(shared, alone, rtol=0.1 if wrapped == "every term" else 1e-4, atol=0)
    assert shared[-1] < shared[0]
