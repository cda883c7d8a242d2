"""`nb_ddp.map` and `nb_ddp.collect`."""

import re

import pytest


@pytest.mark.any_pool
def test_results_are_in_order_and_of_the_notebooks_classes(nb, ranks):
    nb.run("""
        import dataclasses
        @dataclasses.dataclass
        class Job:
            x: torch.Tensor
            then: object
        model, data, offset = nn.Linear(3, 2), torch.randn(9, 3), 5
        def work(job):
            place = "cuda" if torch.cuda.is_available() else "cpu"
            return Job(job.then(model.to(place)(job.x.to(place))), None)
        jobs = [Job(row, lambda it: it + offset) for row in data]
        expected = model(data) + offset
        found = nb_ddp.map(work, iter(jobs))
        assert all(type(each) is Job for each in found)
        torch.testing.assert_close(torch.stack([each.x for each in found]), expected)
    """)
    assert "20,000 of 20,000 items" in nb.run("got = nb_ddp.map(abs, range(-20_000, 0))").text
    assert nb.value("got == list(range(20_000, 0, -1)), nb_ddp.map(abs, [])") == (True, [])
    assert nb.value("nb_ddp.map(lambda _: dist.get_rank(), 'abc', ranks=[1])") == [1, 1, 1]
    assert nb.value("nb_ddp.map(str, range(3), background=True).result()") == ["0", "1", "2"]


def test_a_free_rank_takes_the_next_item(nb):
    nb.run("""
        def work(item):
            while item == 0 and not os.path.exists("item 29"): time.sleep(0.01)
            open(f"item {item}", "w").close()
            return dist.get_rank()
    """)
    first, *others = nb.value("nb_ddp.map(work, range(30), timeout=30)")
    assert set(others) == {1 - first}


def test_each_item_has_its_own_random_numbers_on_any_rank(nb):
    draw = "torch.manual_seed(1) and nb_ddp.map(lambda _: torch.rand(1).item(), range(20){})"
    drawn = nb.value(draw.format(""))
    assert len(set(drawn)) == 20 and drawn == nb.value(draw.format(", ranks=[1]"))


@pytest.mark.parametrize(
    ("fault", "error"),
    [("1 / 0", "RankError"), ("time.sleep(600)", "KeyboardInterrupt"), ("os.abort()", "RankError")],
)
@pytest.mark.slow("os.abort")
def test_what_is_done_is_kept_and_only_the_rest_runs(nb, fault, error):
    nb.run(f"""
        def work(item):
            time.sleep(0.05)
            if item == "f" and is_broken: print("fault", flush=True); {fault}
            return item, is_broken
        is_broken = True
    """)
    cell = nb.wait(nb.start("nb_ddp.map(work, 'abcdefg')"), until="fault")
    if error == "KeyboardInterrupt":
        nb.interrupt()
    assert nb.wait(cell).error == error
    assert error == "KeyboardInterrupt" or "items[5]: 'f'" in cell.traceback, cell.traceback
    first, last = re.search(r"done, and `(.*); (.*)` has them", cell.traceback).groups()
    nb.run(first)
    kept = nb.value(last)
    assert {0, 1, 2, 3} <= kept.keys() and f"{len(kept)} of 7 items are done" in cell.traceback
    assert (
        "of `work` and 7" in nb.fails("nb_ddp.map(work, 'ab', resume=True)", "StateError").traceback
    )
    nb.run("is_broken = False")
    expected = [(item, index in kept) for index, item in enumerate("abcdefg")]
    assert nb.value("nb_ddp.map(work, 'abcdefg', resume=True)") == expected
    nb.fails("nb_ddp.map(work, 'abcdefg', resume=True)", "StateError")


def test_what_cannot_travel_is_named(nb):
    assert "items[1]" in nb.fails("nb_ddp.map(str, [1, (n for n in ())])", "StateError").traceback
    failed = nb.fails("nb_ddp.map(lambda n: (n for n in ()), [7])", "RankError")
    assert "cannot come back" in failed.traceback and "items[0]: 7" in failed.traceback


@pytest.mark.any_pool
def test_a_model_for_each_item_draws_no_warning_and_has_its_own_curve(nb):
    cell = nb.run("""
        from torch.utils.data import TensorDataset
        data = TensorDataset(torch.randn(16, 2))
        def train(rate):
            model = nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), rate)
            for (x,) in DataLoader(data, 4):
                optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
                nb_ddp.log(rate=rate)
            return model
        models = nb_ddp.map(train, [0.1, 0.2, 0.3])
    """)
    assert cell.warnings == [] and nb.value("type(models[2]).__name__") == "Linear"
    rows = nb.value("[(it['item'], it['step'], it['rate']) for it in nb_ddp.history()]")
    assert sorted(rows) == [
        (n, s, rate) for n, rate in enumerate([0.1, 0.2, 0.3]) for s in range(4)
    ]
    assert re.search(r"item 0.*item 1.*item 2", str([it["content"] for it in cell.messages]))


@pytest.mark.any_pool
def test_collect_gives_each_sample_once_and_in_order(nb, ranks):
    nb.run(
        """%%ddp
        import numpy as np
        from torch.utils.data import Subset
        data = list(range(5))
        for shuffle in (False, True):
            sampler = DistributedSampler(data, shuffle=shuffle)
            loader = DataLoader(data, 2, sampler=sampler)
            batches = [x.to(device) for x in loader]
            sampler.set_epoch(7)
            own = torch.cat(batches)
            pair = own.cpu().numpy(), [str(n) for n in own.tolist()]
            got = nb_ddp.collect({"t": own, "b": batches, "pair": pair}, loader)
            assert got["t"].tolist() == got["b"].tolist() == data and got["t"].device == own.device
            assert isinstance(got["pair"][0], np.ndarray) and got["pair"][0].tolist() == data
            assert got["pair"][1] == list("01234")
        unequal = DataLoader(Subset(data, range(rank, 5, world_size)), 2, shuffle=True)
        assert nb_ddp.collect([n for x in unequal for n in x.tolist()], unequal) == data
        """.replace("\n        ", "\n")
    )
    short = nb.fails("%%ddp\nnb_ddp.collect(own[1:], loader)", "RankError")
    assert "one entry for each sample" in short.traceback
    dropped = "%%ddp\nloader = DataLoader(data, sampler=DistributedSampler(data, drop_last=True))\n"
    assert (
        "drop_last"
        in nb.fails(dropped + "nb_ddp.collect([*loader], loader)", "RankError").traceback
    )
    nb.fails("nb_ddp.collect([], None)", "PreflightError")


@pytest.mark.any_pool
def test_collect_takes_batches_as_a_loop_appends_them(nb):
    nb.run(
        """
        %%ddp
        import pandas as pd
        data = list(range(8))
        loader = DataLoader(data, 2, sampler=DistributedSampler(data))
        batches = [x.to(device) for x in loader]
        def collect(make): return nb_ddp.collect(list(map(make, batches)), loader)
        same, double = collect(lambda x: (x, 2 * x))
        assert same.tolist() == (double // 2).tolist() == data
        got = collect(lambda x: {"n": x.tolist(), "more": {"t": x}})
        assert got["n"] == got["more"]["t"].tolist() == data
        assert collect(lambda x: tuple(map(str, x.tolist()))) == list("01234567")
        padded = collect(lambda x: x[:, None].expand(-1, 1 + int(x[0])))
        assert [int(row[0]) for row in padded] == data and len(set(map(len, padded))) > 1
        frame = collect(lambda x: pd.DataFrame({"n": x.tolist()}))
        assert frame.equals(pd.DataFrame({"n": data}))
        """
    )


def test_a_collective_in_a_map_is_explained(nb):
    cell = nb.fails("nb_ddp.map(lambda _: dist.barrier(), [0])", "HangError")
    assert "each rank works alone" in cell.traceback


@pytest.mark.any_pool
def test_no_two_items_share_the_draws_of_a_generator(nb):
    (nb.folder / "with_a_generator.py").write_text("import random\nown = random.Random(0)")
    make = """
        import random, numpy as np, with_a_generator
        torch.manual_seed(0)
        new, old, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        held = {"generator": torch.Generator().manual_seed(0)}
        def draw(_):
            time.sleep(0.01)
            numbers = new.random(), old.randn(), plain.random(), with_a_generator.own.random()
            return [*numbers, torch.rand(1, **held).item()]
    """
    nb.run(make)
    first, second = (nb.value("nb_ddp.map(draw, range(20))") for _ in range(2))
    assert len({number for row in first + second for number in row}) == 200
    nb.run(make)
    assert nb.value("nb_ddp.map(draw, range(20), ranks=[1])") == first


def test_a_map_resumes_by_content_and_outlasts_other_maps(nb):
    define = "def work(x): return {} / (5 - x[0].item())"
    nb.run(define.format(1) + "\nrows = [torch.tensor([n]) for n in range(6)]")
    nb.fails("nb_ddp.map(work, rows, ranks=[0])", "RankError")
    nb.fails("nb_ddp.map(lambda x: 1 / (5 - x), range(6))", "RankError")
    for call, words in [
        ("lambda s: s.upper(), 'abcdef'", "another function"),
        ("lambda x: 2 / (6 - x), range(6)", "another function"),
        ("lambda x: 1 / (5 - x), range(10, 16)", "other items"),
    ]:
        assert words in nb.fails(f"nb_ddp.map({call}, resume=True)", "StateError").traceback
    nb.fails("nb_ddp.map(work, rows[5:])", "RankError")
    nb.run("def work(x): return 'fixed'")
    assert nb.value("nb_ddp.map(work, rows[5:])") == ["fixed"]
    cell = nb.run("got = nb_ddp.map(work, [it.clone() for it in rows[::-1]], resume=True)")
    assert nb.value("got") == ["fixed", *(1 / (5 - n) for n in range(4, -1, -1))]
    assert "`work` has been edited" in cell.text


def test_what_items_share_travels_once_and_each_gets_a_copy(nb):
    nb.run("""
        import numpy as np, tracemalloc
        table, array, words = torch.zeros(1 << 18), np.zeros(1 << 17), list(map(str, range(10**5)))
        def work(item):
            n, table, array, words, again = item
            table += n; array += n; words.append(n)
            return table[0].item(), float(array[0]), len(again)
        tracemalloc.start()
        got = nb_ddp.map(work, [(n, table, array, words, words) for n in range(60)])
        peak = tracemalloc.get_traced_memory()[1]; tracemalloc.stop()
    """)
    assert nb.value("got") == [(n, n, 10**5 + 1) for n in range(60)]
    assert nb.value("peak") < 45 << 20  # a copy for each would be 170 MiB
