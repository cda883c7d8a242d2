"""A detached run's ssh connections outlive the kernel that made them."""

import pytest
from long_runs import NET, run_id, training, weights


@pytest.mark.slow
def test_a_run_on_two_hosts_outlives_its_kernel(cluster):
    first, second = cluster.new_notebook(), cluster.new_notebook()
    try:
        first.run(NET + "%config DDP.link_timeout = 4")
        first.run(training("--background --hosts a,b --cpus 1", steps=30))
        first.run("%ddp wait")
        undisturbed = weights(first)
        first.run(NET)
        name = run_id(first.run(training("--detach", steps=30, each_step="time.sleep(0.25)")))
        first.kill()
        second.run(f"%ddp attach {name} --background")
        assert weights(second, "nb_ddp.peek('model')") != undisturbed
        second.run("%ddp wait")
        assert weights(second) == undisturbed
        cluster.assert_no_process_is_left(within=15)
    finally:
        first.close()
        second.close()
