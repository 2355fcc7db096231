"""What goes into an archive of compile caches, and what comes out of one."""

import asyncio
import os
import threading
import zipfile
from pathlib import Path

import pytest

from flytekitplugins.torchelastic.agent.compile_caches import archive, keeper
from flytekitplugins.torchelastic.protocol.records.compile_caches import CompileCache


def write(folder, name, size=1):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(bytes(size))


@pytest.mark.slow
def test_the_default_folders_are_the_libraries_own():
    from torch._inductor import codecache

    folders = archive.cache_folders({})
    assert (
        str(folders["inductor"]) == pytest.importorskip("torch._inductor.runtime.cache_dir_utils").default_cache_dir()
    )
    assert str(folders["headers"]) == getattr(codecache, "_HEADER_DIR", str(folders["headers"]))
    assert str(folders["triton"]) == pytest.importorskip("triton.knobs").cache.get_triton_dir("cache")


def test_it_has_only_this_jobs_whole_kernels_within_the_bound(tmp_path, mocker):
    mocker.patch.object(archive, "MOST_BYTES", 10)
    kept = [f"{'A' * 52}/kernel.cubin", f"ab/{'c' * 52}.main.so", f"{'c' * 52}.h.gch", "fxgraph/ab/key/graph"]
    strangers = ["inputs.pb", "data/rows", "hf/token", f"hf/blobs/{'0' * 64}.bin", f"{'0' * 32}/call", "locks/a"]
    drafts = ["fxgraph/.1.tmp", f"{'A' * 52}/tmp.pid_1/kernel"]
    for name in (*kept, *strangers, *drafts, "fxgraph/old", "triton/0/large/__grp__kernel.json"):
        write(tmp_path, name)
    write(tmp_path, "triton/0/large/kernel.cubin", 8)
    os.utime(tmp_path / "fxgraph/old", (1, 1))
    (tmp_path / "fxgraph/link").symlink_to("/etc/passwd")
    assert [file.name for file in archive.new_files({"cache": tmp_path}, 2)] == [f"cache/{name}" for name in kept]


def test_unpacking_replaces_nothing_keeps_the_mode_and_ends_with_tritons_index(tmp_path, mocker):
    theirs, ours = {"inductor": tmp_path / "theirs"}, {"inductor": tmp_path / "ours"}
    for name, size in {"theirs/triton/both": 1, "theirs/triton/__grp__": 1, "theirs/triton/new": 3}.items():
        write(tmp_path, name, size)
    write(tmp_path, "ours/triton/both", 2)
    (tmp_path / "theirs/triton/new").chmod(0o750)
    archive.pack(archive.new_files(theirs, 0), theirs, tmp_path / "packed")
    moves = mocker.spy(Path, "replace")
    archive.unpack(tmp_path / "packed", ours)
    assert [call.args[1].name for call in moves.call_args_list] == ["new", "__grp__"]
    assert [file.size for file in archive.new_files(ours, 0)] == [1, 2, 3]
    assert (tmp_path / "ours/triton/new").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("name", ["inductor/../outside", "/outside", "other/file"])
def test_nothing_is_unpacked_outside_the_caches(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "packed", "w") as packed:
        packed.writestr(name, "code")
    with pytest.raises(ValueError, match="in none of the caches"):
        archive.unpack(tmp_path / "packed", {"inductor": tmp_path / "cache"})


def test_a_node_tries_only_its_own_kind_of_machines_and_goes_on_when_the_store_fails(tmp_path, mocker):
    blobs = mocker.Mock(**{"get.side_effect": OSError("down")})
    machines = [archive.kind_of_machine({"torch": version}) for version in ("2.12", "2.13")]

    async def join():
        node = keeper.CompileCacheKeeper({"torch": "2.13"}, {}, tmp_path, blobs, "", None, print)
        running = asyncio.ensure_future(node.run(print, ""))
        node.hear_of([CompileCache("", 1, machine, uri=machine) for machine in machines])
        await node.begin_round(stores=False)
        assert not running.done()

    asyncio.run(join())
    assert [call.args[0] for call in blobs.get.call_args_list] == machines[1:]


def test_a_transfer_that_has_used_up_the_nodes_patience_holds_up_no_round(tmp_path, mocker):
    mocker.patch.object(keeper, "_PATIENCE", 0.01)
    release = threading.Event()
    blobs = mocker.Mock(**{"get.side_effect": lambda *_: release.wait(60)})

    async def join():
        node = keeper.CompileCacheKeeper({}, {}, tmp_path, blobs, "", None, print)
        running = asyncio.ensure_future(node.run(print, ""))
        node.hear_of([CompileCache("", 1, archive.kind_of_machine({}), uri="slow")])
        await node.await_warm()
        sleeps = mocker.spy(asyncio, "sleep")
        await node.begin_round(stores=False)
        release.set()
        assert not running.done() and all(call.args[0] <= 0 for call in sleeps.call_args_list)

    asyncio.run(join())
