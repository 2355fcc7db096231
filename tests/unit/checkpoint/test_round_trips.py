"""What goes into a checkpoint comes back. The ranks are played in this process, on a real node's copies."""

import collections
import copy
import os
import pickle
import random
import shutil

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings, strategies
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from flytekitplugins.torchelastic import get_checkpoint
from flytekitplugins.torchelastic.checkpoint.objects.digests import hashed_rows, tensor_digest, tensor_digests
from flytekitplugins.torchelastic.checkpoint.objects.tensors import as_bytes
from flytekitplugins.torchelastic.checkpoint.save.writing import SaveWriter
from flytekitplugins.torchelastic.checkpoint.tiers.copies import memory_folder
from testing.harness.node import Node, same

MIB = 2**20


def training(seed, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad = False
    optimizer = optimizer(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2 + seed, 4]),
    }


def train(state, steps):
    for step in steps:
        state["optimizer"].zero_grad()
        state["model"](torch.randn(8, 4, generator=torch.Generator().manual_seed(step))).sin().sum().backward()
        state["optimizer"].step()
        state["lr"].step()
    return copy.deepcopy(dict(state["model"].state_dict()))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.NAdam])
@pytest.mark.parametrize(("saved_at", "is_fresh"), [(0, True), (0, False), (3, True), (3, False)])
def test_training_goes_on_exactly_as_if_it_had_not_stopped(node, optimizer, saved_at, is_fresh):
    first, second = training(0, optimizer), training(1, optimizer)
    train(first, range(saved_at))
    checkpoint = node.save(first)
    train(second, range(0 if is_fresh else 2))
    checkpoint.load(second)
    expected = train(training(0, optimizer), range(6))
    assert same(train(second, range(saved_at, 6)), expected) and same(train(first, range(saved_at, 6)), expected)


def test_state_dicts_may_be_passed_in_place_of_their_objects(node):
    first, second = training(0), training(1)
    train(first, range(3))
    state = {key: value.state_dict() for key, value in second.items()}
    node.save({key: value.state_dict() for key, value in first.items()}).load(state)
    for key in ("optimizer", "lr"):
        second[key].load_state_dict(state[key])
    assert same(train(second, range(3, 6)), train(first, range(3, 6)))


def test_a_compiled_model_and_objects_in_containers(node):
    first, second = training(0), training(1)
    train(first, range(2))
    compiled = torch.compile(first["model"], backend="eager")
    checkpoint = node.save({"parts": [compiled, {"rest": (first["optimizer"], first["lr"])}]})
    checkpoint.load({"parts": [second["model"], {"rest": (second["optimizer"], second["lr"])}]})
    assert same(train(second, range(2, 5)), train(first, range(2, 5)))


def test_a_stateful_loader_and_random_states_go_on_where_they_were(node):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    first, second = (loaders.StatefulDataLoader(range(20), batch_size=2, shuffle=True) for _ in range(2))
    batches, generator, losses = iter(first), torch.Generator().manual_seed(5), []
    next(batches), next(batches)
    others = {"python": random.getstate(), "array": numpy.arange(3), "losses": [1.0, 2.0]}
    checkpoint = node.save({"loader": first, "generator": generator, **others})
    state = {"loader": second, "generator": torch.Generator(), "python": None, "array": None, "losses": losses}
    checkpoint.load(state)
    assert same(list(second), list(batches)) and same(state["generator"].get_state(), generator.get_state())
    assert (state["python"], list(state["array"]), losses) == (others["python"], [0, 1, 2], [1.0, 2.0])


TENSORS = strategies.sampled_from(
    [
        torch.tensor(3),
        torch.empty(0, 2),
        torch.arange(6.0).reshape(2, 3).T,
        torch.arange(100)[10:20:3],
        torch.ones(1).expand(5),
        torch.ones(1, 4)[:, 0],
        torch.ones(3, dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.tensor([1j]).conj(),
    ]
)
KEYS = strategies.sampled_from(["a", "b", "params", "é /", 0, 7])
VALUES = strategies.recursive(
    TENSORS | strategies.sampled_from([None, 1, 0.5, "text", b"bytes", (1, 2), {3}, collections.Counter({30: 1})]),
    lambda inner: strategies.lists(inner, max_size=3) | strategies.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(value=VALUES)
def test_any_nesting_comes_back_with_its_keys_and_types(node, value):
    node.save({"value": value}, {"value": value}).load(state := {})
    assert same(state, {"value": value})


def test_values_that_differ_go_back_to_their_rank_and_equal_ones_are_stored_once(node, capfd):
    def state(rank):
        seen = torch.zeros(MIB, dtype=torch.int32)
        seen[12345] = rank
        return {"model": {"weight": torch.ones(4 * MIB)}, "position": 100 + rank, "seen": seen}

    node.save(*map(state, range(3)))
    assert node.bytes_in("shm") == pytest.approx((16 + 3 * 4) * MIB, rel=0.01)
    for rank in range(3):
        node.checkpoint(rank, 3).load(loaded := {"position": 0, "seen": torch.empty(MIB, dtype=torch.int32)})
        assert (loaded["position"], loaded["seen"].sum()) == (100 + rank, rank)
    assert "different values" not in capfd.readouterr().err
    node.checkpoint(1, 2).load(loaded := {})
    assert same(loaded, state(0)) and "different values for position, seen." in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("layout", ["plain", "transposed", "offset", "wider"])
def test_a_large_tensor_loads_into_any_layout_and_straight_from_the_file_where_it_fits(node, mocker, dtype, layout):
    saved = {"first": torch.ones(2**16 + 1, dtype=torch.uint8), "large": torch.randn(300, 301).relu().to(dtype)}
    target = {
        "plain": torch.zeros(300, 301, dtype=dtype),
        "transposed": torch.zeros(301, 300, dtype=dtype).t(),
        "offset": torch.zeros(302, 301, dtype=dtype)[1:-1],
        "wider": torch.zeros(300, 301, dtype=torch.float32 if dtype == torch.bfloat16 else dtype),
    }[layout]
    checkpoint, load = node.save({"model": saved}), mocker.spy(torch, "load")
    checkpoint.load({"model": {"first": torch.zeros_like(saved["first"]), "large": target}})
    assert target.to(dtype).equal(saved["large"])
    assert load.called == (layout == "transposed" or target.dtype != dtype)


def test_a_download_is_a_standard_checkpoint(node, tmp_path):
    first, second = training(0), training(1)
    weights = train(first, range(2))
    folder = get_checkpoint(fallback=node.save(first | {"epoch": 3}).uri).download()
    dcp.load(state := {"model": second["model"].state_dict(), "epoch": 0}, checkpoint_id=folder)
    assert same(dict(state["model"]), weights) and state["epoch"] == 3
    dcp_to_torch_save(folder, tmp_path / "one.pt")
    whole = torch.load(tmp_path / "one.pt", weights_only=False)
    assert same(
        whole["optimizer"]["state"]["1.bias"]["exp_avg"], first["optimizer"].state[first["model"][1].bias]["exp_avg"]
    )


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 100)])
def test_a_damaged_file_is_noticed_before_a_tensor_is_changed(node, harm):
    checkpoint = node.save({"a": {"w": torch.ones(MIB)}, "b": {"w": torch.ones(MIB)}})
    for file in sorted((node.folder / "store").rglob("*.distcp")):
        state, content = {"a": {"w": torch.zeros(MIB)}, "b": {"w": torch.zeros(MIB)}}, file.read_bytes()
        harm(file)
        with pytest.raises(FileNotFoundError, match=f"{file.name} is missing or cut short"):
            get_checkpoint(fallback=checkpoint.uri).load(state)
        assert not state["a"]["w"].any() and not state["b"]["w"].any()
        file.write_bytes(content)
        harm(node.copies.find("round-1", file.name))
        checkpoint.load(state)
        assert state["a"]["w"].all() and state["b"]["w"].all()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"net": None}, "it has no 'net', only 'first', 'model', 'optimizer'"),
        ({"model": torch.nn.Linear(2, 3)}, r"model.weight has the shape \[2, 2\], and this has the shape \[3, 2\]"),
        ({"model": torch.nn.Linear(2, 2, bias=False)}, "has bias, which this model has not"),
        ({"model": {"other": torch.ones(1)}}, "it has no model.other"),
        ({"model": torch.nn.Linear(2, 2, device="meta")}, "to_empty"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)], 0.1)}, r"groups of \[2\] parameters, and this has \[1\]"),
    ],
)
def test_a_state_that_does_not_fit_is_left_as_it_was(node, wrong, message):
    model, state = torch.nn.Linear(2, 2), {"first": torch.zeros(1), **wrong}
    checkpoint = node.save(
        {"first": torch.ones(1), "model": model, "optimizer": torch.optim.SGD(model.parameters(), 1)}
    )
    with pytest.raises(ValueError, match=message):
        checkpoint.load(state)
    assert not state["first"]


def test_only_what_is_loaded_is_downloaded_and_only_once_a_node(node, tmp_path, mocker):
    node.save(*[{"model": {"w": torch.ones(MIB)}, "optimizer": {"m": torch.ones(MIB)}}] * 2)
    other = Node(tmp_path / "other")
    other.stored, gets = node.stored, mocker.spy(other.blobs, "get")
    for rank in (0, 1, 0):
        other.checkpoint(rank, 2).load({"model": None})
    assert gets.call_count == 2 and other.bytes_in("shm") == pytest.approx(4 * MIB, rel=0.01)


def test_a_node_holds_two_copies_in_the_same_memory_and_an_older_one_still_loads(node):
    inodes, checkpoints = [], []
    for step in range(5):
        checkpoints.append(node.save({"w": torch.full([MIB], step)}))
        inodes.append({file.stat().st_ino for file in (node.folder / "shm").rglob("*.distcp")})
    assert inodes[1:] == [inodes[1]] * 4 and node.bytes_in("shm") == pytest.approx(16 * MIB, rel=0.01)
    for step, checkpoint in enumerate(checkpoints):
        checkpoint.load(state := {})
        assert (state["w"] == step).all()


def test_a_retired_copy_serves_again_until_a_save_has_taken_its_memory(node, mocker):
    gets = mocker.spy(node.blobs, "get")

    def fall_back_to(checkpoint):
        node.copies.retire(f"round-{checkpoint.step}".__eq__)
        checkpoint.load(state := {})
        return state["w"].unique().item(), gets.call_count

    first, second = (node.save({"w": torch.full([MIB], step)}) for step in (1, 2))
    assert fall_back_to(first) == (1, 0)
    node.write({"w": torch.full([MIB], 3)}, 0, 1)
    assert fall_back_to(second) == (2, 1)


def test_a_copy_that_is_retired_while_a_rank_looks_is_no_error(node, mocker):
    node.save({"x": torch.ones(2**20)})
    folders = [*node.copies.memory.iterdir(), node.copies.memory / "retired"]
    iterdir = type(node.folder).iterdir
    mocker.patch.object(type(node.folder), "iterdir", lambda path: folders if path.name == "shm" else iterdir(path))
    assert len(node.copies.inodes()) == len(node.copies.files(node.stored.save))


def test_beyond_their_share_of_the_room_the_copies_go_to_disk_and_one_line_says_so(tmp_path, capfd, mocker):
    node = Node(tmp_path)
    node.copies.free_memory = lambda: 20 * MIB - node.bytes_in("shm")
    for step in range(3):
        checkpoint = node.save({name: {"w": torch.full([MIB], step + 0.0)} for name in "abcd"})
        assert node.bytes_in("shm") <= 10 * MIB and node.bytes_in("disk") >= 8 * MIB
    checkpoint.load(state := {})
    assert all((value["w"] == 2).all() for value in state.values())
    assert capfd.readouterr().err.count("50% of the 20 MiB") == 1


def test_a_container_deletes_what_an_earlier_one_left_and_not_what_is_in_use(tmp_path):
    with memory_folder(str(tmp_path)) as first:
        left = shutil.copytree(first, f"{first}-of-a-dead-container")
        with memory_folder(str(tmp_path)):
            assert first.exists() and not os.path.exists(left)
    assert not list(tmp_path.iterdir())


def test_folders_of_all_ranks_come_back_as_one_with_each_ranks_own_version_of_a_name(node, tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}/sub [1]").mkdir(parents=True)
        for name, text in {"sub [1]/é*": "equal", "rng": rank, f"rank{rank}": rank, "empty": ""}.items():
            (tmp_path / f"{rank}" / name).write_text(str(text))
    node.save(tmp_path / "0", tmp_path / "1")
    for rank, ranks, rng in [(0, 2, "0"), (1, 2, "1"), (1, 3, "0")]:
        folder = node.checkpoint(rank, ranks).download()
        found = {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}
        assert found == {"sub [1]/é*": "equal", "rng": rng, "rank0": "0", "rank1": "1", "empty": ""}
    with pytest.raises(ValueError, match=r"Use download\(\)"):
        node.checkpoint(0, 2).load({"model": None})


def test_a_folder_keeps_its_executable_bits_and_its_empty_folders(node, tmp_path):
    (tmp_path / "model/logs/empty").mkdir(parents=True)
    for name, mode in {"run": 0o755, "same": 0o644}.items():
        (tmp_path / "model" / name).write_text("equal")
        (tmp_path / "model" / name).chmod(mode)
    folder = node.save(tmp_path / "model").download()
    assert [os.access(folder / name, os.X_OK) for name in ("run", "same")] == [True, False]
    assert (folder / "logs/empty").is_dir() and os.access(node.save(folder / "run").download() / "run", os.X_OK)


@pytest.mark.parametrize("target", [".", "..", "link", "../other", None])
def test_a_loop_of_links_or_a_pipe_is_refused(node, tmp_path, target):
    for name in ("sub", "other"):
        (tmp_path / "model" / name).mkdir(parents=True)
    (tmp_path / "model/other/back").symlink_to("../sub")
    (tmp_path / "model/sub/link").symlink_to(target) if target else os.mkfifo(tmp_path / "model/sub/pipe")
    with pytest.raises(ValueError, match="loop of symbolic links" if target else "pipe is a pipe"):
        node.save(tmp_path / "model")


def test_many_small_records_take_about_their_pickle_and_are_filled_in_place(node):
    history = [{"step": step, "loss": numpy.float32(step), "at": (step, None)} for step in range(2000)]
    saved = {"log": {"history": history}, "by step": dict(enumerate(range(10_000, 12_000)))}
    own, by_step = [{"step": -1}], collections.OrderedDict(stale=1)
    node.save(saved).load(state := {"log": {"history": own}, "by step": by_step})
    assert state["log"]["history"] is own and own == history and by_step == saved["by step"]
    assert node.stored.size < 2 * len(pickle.dumps(saved))


def test_an_optimizer_with_many_groups_is_not_taken_for_records(node):
    parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(40)]
    first, second = (torch.optim.SGD([{"params": [parameter]} for parameter in parameters], rate) for rate in (0.5, 1))
    node.save({"optimizer": first}).load({"optimizer": second})
    assert {group["lr"] for group in second.param_groups} == {0.5}


def test_the_hash_that_stands_for_a_gpus_tensor_tells_apart_what_sums_do_not(mocker):
    mocker.patch("flytekitplugins.torchelastic.checkpoint.objects.digests._BLOCK", 2**17)
    zeros = torch.zeros(3 * 2**16 + 5, dtype=torch.uint8)
    tensors = [zeros.index_fill(0, torch.tensor(place), 1) for place in random.Random(0).sample(range(len(zeros)), 100)]
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        weight = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
        ones = torch.ones_like(weight)
        board = (torch.arange(256)[:, None] // 32 + torch.arange(512)) % 2
        tensors += [weight, -weight, weight.flip(0), weight.flip(1), weight.roll(64, 0), ones, -ones]
        tensors += [ones * board, ones * (1 - board), ones.triu(), ones.tril()]
    hashes = [bytes(hashed_rows(as_bytes(tensor)).numpy()) for tensor in tensors]
    assert len(set(hashes)) == len(tensors) and len(hashes[-1]) == 4 * 32
    shifted = torch.cat([zeros[:1], as_bytes(tensors[-1])])[1:]
    assert bytes(hashed_rows(shifted).numpy()) == hashes[-1]


def test_what_only_rank_0_has_is_not_hidden_by_another_ranks_placeholder(node):
    own = {"best": {"accuracy": 0.9}, "history": [torch.ones(1)]}
    node.save(own, {"best": None, "history": []})
    for rank, ranks, expected in [(0, 3, own), (2, 3, own), (1, 2, {"best": None, "history": []})]:
        node.checkpoint(rank, ranks).load(state := {})
        assert same(state, expected)


def test_tensors_that_are_one_in_the_fresh_state_get_their_own_values(node):
    model, best, fresh = (torch.nn.Linear(2, 2) for _ in range(3))
    node.save({"model": model, "best": best.state_dict()}).load(state := {"best": fresh.state_dict(), "model": fresh})
    assert same(fresh.state_dict(), model.state_dict()) and same(state["best"], best.state_dict())


def test_an_optimizers_state_follows_the_parameters_names_in_any_order(node):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    first, second = (torch.optim.Adam(list(model.parameters())[::order]) for order in (1, -1))
    model(torch.ones(2)).sum().backward()
    first.step()
    node.save({"model": model, "optimizer": first}).load({"model": model, "optimizer": second})
    assert all(same(first.state[parameter], second.state[parameter]) for parameter in model.parameters())


def test_generators_and_containers_are_filled_in_place_and_no_value_is_rounded(node):
    def state(seed):
        generators = [numpy.random.default_rng(seed), numpy.random.RandomState(seed), random.Random(seed)]
        return dict(enumerate([*generators, collections.deque([seed]), {seed}, collections.UserDict(lr=seed)]))

    first, second = state(1), state(2)
    node.save(first | {"best": torch.tensor(0.75)}).load(loaded := second | {"best": torch.tensor(0)})
    assert all(first[key].random() == second[key].random() if key < 3 else first[key] == second[key] for key in first)
    assert loaded["best"] == 0.75


def test_modules_with_no_state_or_none_yet_and_sparse_tensors(node):
    def state():
        observer = torch.ao.quantization.PerChannelMinMaxObserver()
        return {"loss": torch.nn.MSELoss(), "lazy": torch.nn.LazyLinear(2), "observer": observer, "sparse": None}

    first, second = state() | {"sparse": torch.eye(2).to_sparse()}, state()
    first["observer"](first["lazy"](torch.ones(3, 4)))
    node.save(first).load(second)
    assert all(same(first[key].state_dict(), second[key].state_dict()) for key in ("lazy", "observer"))
    assert same(second["sparse"].to_dense(), torch.eye(2))


def test_digests_that_threads_make_belong_to_their_tensors():
    tensors = {size: torch.full([size], size) for size in (MIB, 3, MIB // 2, 5, MIB + 1)}
    assert tensor_digests(tensors) == {size: tensor_digest(tensor) for size, tensor in tensors.items()}


def test_a_lone_rank_that_hashes_while_it_copies_writes_the_same_files_as_any_other(tmp_path):
    tied = torch.rand(MIB // 3)
    state = {name: {"w": torch.rand(700, 500).T, "b": torch.rand(3), "tied": tied} for name in "abc"}
    state["mixed"] = {"w": torch.rand(MIB).bfloat16(), "step": 3}
    copies = [Node(tmp_path / str(local_ranks)).copies for local_ranks in (1, 2)]
    written = [SaveWriter(own, 2, 0, count).write_state("save", state) for count, own in enumerate(copies, 1)]
    lone, other = ({name: own.find("save", name).read_bytes() for name in own.names("save")} for own in copies)
    assert lone == other and written[0] == written[1]
