"""The one loop that runs a model over rows."""

import os
import socket
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import xbottleneck as xb
from xbottleneck.data import workers as reading
from xbottleneck.features import runner

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, workers are threads.")


@pytest.fixture
def workers(monkeypatch):
    """Even the least job gets two."""
    monkeypatch.setattr(reading, "_SECONDS_FOR_A_WORKER", 1e-9)
    monkeypatch.setattr(reading, "core_count", lambda: 2)


def as_tensors(batches):
    return map(torch.tensor, batches)


def test_a_batch_that_does_not_fit_is_halved_once_and_for_all():
    sizes = []

    def work(rows, batch):
        sizes.append(len(batch))
        if len(batch) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return batch * 2

    rows = torch.arange(20)
    assert torch.cat(list(runner.run(work, as_tensors, rows, 10))).equal(rows * 2)
    assert sizes == [10, 5, 3, 3, 3, 1, 3, 3, 3, 1]


@pytest.mark.parametrize("message", ["out of memory", "something else"])
def test_an_error_that_smaller_batches_do_not_mend_is_raised(message):
    def work(rows, batch):
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message):
        list(runner.run(work, as_tensors, torch.arange(9), 4))


@pytest.mark.parametrize("fork", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_any_batches_come_whole_and_in_order(seed, fork):
    generator = torch.Generator().manual_seed(seed)
    cuts = (torch.randperm(49, generator=generator)[:9] + 1).sort().values
    batches = [one.tolist() for one in torch.randperm(50, generator=generator).tensor_split(cuts)]
    read = reading.read_batches(str, lambda _, items: list(map(int, items)), batches, seed, fork)
    assert list(read) == batches


class Archive(torch.utils.data.Dataset):
    """Every item comes from one open file, and its label says which process read it."""

    def __init__(self, file):
        self.file, self.owner = file, os.getpid()

    def __len__(self):
        return 200

    def __getitem__(self, row):
        self.file.seek(row * 4)
        os.sched_yield()
        return torch.tensor(list(self.file.read(4))).float(), int(os.getpid() != self.owner)


@on_linux
def test_workers_read_a_dataset_though_it_has_one_open_file(workers, tmp_path):
    values = torch.randint(256, (200, 4), dtype=torch.uint8)
    (tmp_path / "archive").write_bytes(values.numpy().tobytes())
    with (tmp_path / "archive").open("rb", buffering=0) as file:
        data = xb.as_data(DataLoader(Archive(file), num_workers=1), "test")
        assert data.labels.sum() == 200 - 16  # all but the first batch, which is timed
        # Each is checked against what the workers read.
        assert torch.stack([data.inputs[row] for row in range(200)]).equal(values.float())


class Remote(torch.utils.data.Dataset):
    """It connects on first use to a thread that answers each row's number with the same byte."""

    connection = None

    def __len__(self):
        return 200

    def __getitem__(self, row):
        if self.connection is None:
            self.connection, server = socket.socketpair()
            self.owner = os.getpid()
            threading.Thread(target=echo, args=[server], daemon=True).start()
        self.connection.send(bytes([row]))
        os.sched_yield()
        return torch.full((2,), float(self.connection.recv(1)[0])), int(self.owner != os.getpid())

    def __del__(self):
        if self.connection is not None:
            self.connection.close()


def echo(server):
    with server:
        while request := server.recv(1):
            server.send(request)


@on_linux
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*fork:DeprecationWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("count", "is_used"), [(None, True), (0, True), (1, False)])
def test_a_connection_is_never_shared_between_processes(workers, count, is_used):
    """A label of 1 marks a row that was read through another process's connection."""
    remote = Remote()
    if is_used:
        remote[0]
    data = xb.as_data(remote if count is None else DataLoader(remote, num_workers=count), "test")
    assert not data.labels.any()
    backbone = xb.wrap_classifier(torch.nn.Linear(2, 2), classes=2).backbone
    reader = runner.Runner(backbone, data.inputs)
    reader.batch_size = 16
    assert torch.cat(list(reader.on_cpu(torch.arange(200))))[:, 0].tolist() == list(range(200))
    # The user's own workers would otherwise share what was opened here.
    assert is_used or remote.connection is None


SCRIPT = """
import multiprocessing

multiprocessing.set_start_method("forkserver")
import timm
import xbottleneck as xb

model = xb.wrap_classifier(timm.create_model("test_resnet"), input_size=32)
xb.fit(model, xb.datasets.shapes(90), finetune=True, epochs=1, batch_size=16, workers=2)
print("fitted")
"""


@on_linux
def test_a_script_needs_no_main_guard_where_forkserver_is_the_default(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.stdout == "fitted\n", done.stderr


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_an_audit_does_not_depend_on_the_size_of_a_batch(patch_classifier, planted, monkeypatch):
    """Each class has more images than are kept to find its patterns in."""
    found = []
    for size in (7, 64):
        monkeypatch.setattr(runner, "batch_size", lambda *_, size=size, **__: size)
        options = {"cues": [], "names": False, "effects": False, "cache": False}
        audit = xb.audit(patch_classifier, planted, **options)
        found.append([pattern.share for pattern in audit.patterns])
    assert found[0] == pytest.approx(found[1], abs=0.01)
