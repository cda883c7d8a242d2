"""Libraries that write in native code, and that nb_ddp has never heard of."""

import oracle
import pytest
from test_auto import BEFORE

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

LIBRARIES = """
import pathlib, tokenizers, pyarrow as pa, pyarrow.dataset, pyarrow.orc, pyarrow.parquet as pq
KEPT = pathlib.Path("kept.log")
"""
WRAPPER = "Wrapper = nn.parallel.DistributedDataParallel"
CASES = {
    "a whole file, read back and removed at once": """
        def store(step, path):
            pyarrow.orc.write_table(pa.table({"a": range(step * 5000 + 1)}), path)
            print(pyarrow.orc.read_table(path).num_rows, os.listdir()); os.remove(path)
        for step in range(30): store(step, "a.orc" if step % 2 else pathlib.Path("b.orc"))
    """,
    "one that is overwritten": """
        for step in range(30):
            words = {f"w{at}": at for at in range(step * 300 + 1)}
            tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save("words.json")
            print(tokenizers.Tokenizer.from_file("words.json").get_vocab_size())
    """,
    "a writer that stays open": """
        for step in range(10):
            table = pa.table({"a": range(step * 5000 + 1)})
            with pq.ParquetWriter("parts.parquet", table.schema) as writer:
                for _ in range(3): writer.write_table(table)
            print(pq.read_table("parts.parquet").num_rows)
        del writer, table; os.remove("parts.parquet")
    """,
    "appending": """
        for step in range(10):
            with pa.OSFile("steps.log", "ab") as log: log.write(f"{step}\\n".encode())
        print(open("steps.log").read()); del log
    """,
    "a path in a variable, where no word tells of it": """
        out = "steps" + ".log"; sink = pa.OSFile
        for step in range(10):
            with sink(out, "ab") as log: log.write(f"{step}\\n".encode())
            with sink(str(KEPT), "ab") as log: log.write(f"{step}\\n".encode())
        print(open(out).read(), KEPT.read_text()); del log, sink
    """,
    "a folder that must be new, and an error that the cell catches": """
        for step in range(2):
            try: pyarrow.dataset.write_dataset(pa.table({"a": [1]}), "rows", format="csv")
            except pa.ArrowInvalid: print("it is there")
        print(os.listdir("rows"))
    """,
    "a path that the library has got earlier, or makes from a prefix": """
        import random, time, pyarrow.csv
        library = dict(__name__="library", pa=pa, time=time, random=random.SystemRandom())
        exec(r'''if 1:
            def train(rows, source, prefix):
                with pa.OSFile(f"{prefix}.csv", "w") as file:
                    time.sleep(random.random() / 20); file.write(b"a\\n" + b"1\\n" * rows)
            class Table:
                def save(self): train(self.rows, "", "saved")
        ''', library)
        train, table = library["train"], library["Table"]()
        for table.rows in range(1, 12):
            table.save(); time.sleep(0.005); print(pyarrow.csv.read_csv("saved.csv").num_rows)
            train(table.rows, "corpus.txt", "trained"); time.sleep(0.005)
            print(pyarrow.csv.read_csv("trained.csv").num_rows)
        del library, train, table
    """,
    "a native reader after Python's own writing": """
        import pyarrow.csv
        for step in range(30):
            with open("rows.csv", "w") as file: file.write("a\\n" + "1\\n" * step * 20_000)
            print(pyarrow.csv.read_csv("rows.csv").num_rows)
        del file
    """,
    "a library that reads its caller's variables, and a function in another process": """
        import joblib, pandas as pd
        def size_of(path): return len(pd.read_csv(path))
        def kept(file_limit): return len(frame.query("a < @file_limit", engine="python"))
        (frame := pd.DataFrame({"a": range(9)})).to_csv("frame.csv")
        print(kept(4), joblib.Parallel(2)(joblib.delayed(size_of)("frame.csv") for _ in "ab"))
    """,
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_its_files_are_those_of_one_device(auto_notebook, ranks, case):
    source = f"{CASES[case]}    fit(model, sgd(model), loader)"
    oracle.run_both(auto_notebook, ranks, BEFORE + LIBRARIES, source)


def test_a_cell_that_turns_out_to_be_distributed_leaves_pythons_open(auto_notebook, ranks):
    auto_notebook.clear(), oracle.begin_in(auto_notebook, ranks, BEFORE + WRAPPER)
    source = "Wrapper(model)(X.to(where)).sum().backward()"
    assert "left alone" in auto_notebook.run(f"%%ddp --auto {ranks.flag}\n{source}").text
    assert set(auto_notebook.on_ranks("type(open).__name__")) == {"builtin_function_or_method"}
