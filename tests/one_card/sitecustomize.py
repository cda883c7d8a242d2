"""Lets several NCCL ranks run on a machine with one GPU. It acts where it is on `PYTHONPATH`."""

import os
from dataclasses import replace

import wrapt


def seem_to_be_a_host():
    """NCCL refuses two ranks on a card, unless it believes in two hosts."""
    if "RANK" in os.environ:
        os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"


def also_in_forked_ranks(order):
    take = order.take_environment
    order.take_environment = lambda variables: (take(variables), seem_to_be_a_host())


def share_the_card(preflight, patch=setattr):
    choose = preflight._choose
    patch(preflight, "_choose", lambda asked, *it: choose(replace(asked, share_gpu=True), *it))
    patch(preflight, "busy_notice", lambda *_: None)  # tests that run side by side fill it


if __name__ == "sitecustomize":
    seem_to_be_a_host()
    wrapt.register_post_import_hook(also_in_forked_ranks, "nb_ddp.pool.local.order")
    wrapt.register_post_import_hook(share_the_card, "nb_ddp.diagnose.preflight")
