"""What the kernel remembers of the cells. tests/views/browser has the pages that ask for it."""

import json
import textwrap

import pytest
from notebook_driver import DEADLINE, Cell


@pytest.fixture
def nb(new_notebook):
    return new_notebook(prelude="%load_ext nb_ddp")


def run_in_lab(nb, cell_id, code, deleted=()):
    content = {"code": textwrap.dedent(code), "silent": False, "stop_on_error": False}
    metadata = {"cellId": cell_id, "deletedCells": deleted}
    message = nb.client.session.msg("execute_request", content, metadata=metadata)
    nb.client.shell_channel.send(message)
    nb.wait(Cell(message["header"]["msg_id"]))


def recalled(nb):
    """The outputs by cell, as a new page gets them. The sidebar's snapshot comes last."""
    request = {"nb_ddp": {"request": "recall", "client": "a new page", "since": 0}}
    nb.client.control_channel.send(nb.client.session.msg("comm_info_request", request))
    found = {}
    while "nb_ddp" not in (data := nb.client.get_iopub_msg(DEADLINE)["content"].get("data", {})):
        if transcript := data.get("nb_ddp_transcript"):
            found[transcript["cellId"]] = transcript["outputs"]
    return found


def texts(outputs):
    return [each.get("text") or each["data"]["text/plain"] for each in outputs]


def test_the_largest_outputs_give_way_and_say_so(nb):
    run_in_lab(nb, "result", "print('98.6%')")
    large = "for n in range(9): display({'application/json': {'a': [str(n) * 2**22]}}, raw=True)"
    run_in_lab(nb, "large", large)
    run_in_lab(nb, "many", "for n in range(300): display(n)")
    found = recalled(nb)
    assert 20 << 20 < len(json.dumps(found)) < 30 << 20
    assert texts(found["result"]) == ["98.6%\n"]
    assert texts(found["many"][1:]) == [str(n) for n in range(100, 300)]
    for cell in "large", "many":
        assert "has not kept" in texts(found[cell][:1])[0]


def test_only_what_a_page_would_show_is_kept(nb):
    clears = """
        from IPython.display import clear_output
        for n in range(3): print(n, flush=True); clear_output(wait=True)
        """
    captures = """
        import ipywidgets
        print("outside", flush=True)
        with ipywidgets.Output(): clear_output(); print("inside", flush=True)
        print("again")
        """
    run_in_lab(nb, "clears", clears)
    run_in_lab(nb, "captures", captures)
    run_in_lab(nb, "deleted", "print('scratch')")
    run_in_lab(nb, "twice", "print('first')", deleted=["deleted"])
    run_in_lab(nb, "twice", "print('second')")
    assert {cell: texts(outputs) for cell, outputs in recalled(nb).items()} == {
        "clears": ["2\n"],
        "captures": ["outside\nagain\n"],
        "twice": ["second\n"],
    }
