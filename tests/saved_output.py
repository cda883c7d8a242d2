"""What a notebook would keep of a cell's messages."""

import json


def outputs(cell):
    """The displays that a saved notebook would have."""
    found = {}
    for message in cell.messages:
        if message["msg_type"] in ("display_data", "update_display_data"):
            found[message["content"]["transient"]["display_id"]] = message["content"]["data"]
    return [data for data in found.values() if data]  # a widget leaves an empty one


def saved(cell):
    (data,) = outputs(cell)
    assert data.keys() == {"text/html", "text/plain"}
    return data["text/html"], data["text/plain"].splitlines()


def size(cell):
    return len(json.dumps([outputs(cell), cell.text.splitlines()], indent=8))
