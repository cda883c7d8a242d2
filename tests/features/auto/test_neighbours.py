"""The collectives that go over sockets, on three ranks."""

BEFORE = "import random, torch.distributed as dist; from nb_ddp.features.auto import ranks as own"


def test_bytes_of_any_length_and_tensors_of_any_type_arrive(auto_notebook):
    auto_notebook.clear(), auto_notebook.run(BEFORE)
    auto_notebook.run("""%%ddp --auto --cpus 3
        draw, ranks = random.Random(0), own.ranks
        for _ in range(30):
            sizes = draw.choices([0, 1, (128 << 10) - 20, 128 << 10, 400_000], k=3)
            parts = [draw.randbytes(max(0, size + draw.randint(-20, 20))) for size in sizes]
            assert ranks.share(parts[ranks.rank]) == parts
            dtype = draw.choice([torch.bfloat16, torch.int64, torch.complex64])
            table = torch.randint(9, (3, draw.choice([1, 7, 16_384, 40_000]), 2)).to(dtype).conj()
            assert torch.equal(ranks.stack(table[ranks.rank].T), table.mT)
            assert torch.equal(ranks.add_up(table[ranks.rank].clone()), table.sum(0))
        del ranks
    """)


def test_ranks_that_send_different_shapes_are_named(auto_notebook):
    auto_notebook.clear(), auto_notebook.run(BEFORE)
    source = "%%ddp --auto --cpus 3\nown.ranks.stack(torch.ones(1 + own.ranks.rank // {}))"
    said = auto_notebook.fails(source.format(2), "HangError").traceback
    assert "rank 2     all_gather(float32[2])" in said
    assert auto_notebook.run(source.format(3)).result.count("1.") == 3
