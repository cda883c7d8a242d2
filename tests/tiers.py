"""The second tier: slow tests, most of them variants of an end-to-end test in the first.

`pytest --quick` leaves them out. Each entry is the beginning of a test's id, after its folder.
"""

from importlib import metadata

TORCH = tuple(map(int, metadata.version("torch").split(".")[:2]))

SLOW = """
test_accelerate.py::test_f3
test_as_torchrun.py
test_auto.py::test_it_gives_what_one_device_gives[a compiled
test_auto.py::test_on_more_ranks
test_awkward_notebooks.py
test_causes.py::test_a_dead_rank_is_blamed_and_rank_0_is_rescued[__import__
test_causes.py::test_a_dead_rank_is_blamed_and_rank_0_is_rescued[os._exit
test_causes.py::test_the_oom_killer
test_coming_back.py::test_a_big_result_is_fetched_before_a_resize
test_data.py::test_hugging_face
test_detached.py::test_a_fault_with_nobody
test_detached.py::test_stop_ends
test_example_notebooks.py::test_it_learns
test_export.py::test_an_unseeded_notebook
test_export.py::test_the_scripts_own_names
test_fork_server.py::test_a_killed_server
test_fork_server.py::test_an_import_that_starts
test_hangs.py::test_a_data_set_that_does_not_split
test_hangs.py::test_a_hang_is_named[uneven batches, then a barrier
test_hangs.py::test_a_rank_that_joins_the_deadlock_late
test_hangs.py::test_an_old_torch
test_hangs.py::test_subgroups_hang_and_work_again
test_hosted.py::test_training_errors_interrupts_and_output[kaggle
test_hosted.py::test_training_errors_interrupts_and_output[lowest
test_imports.py::test_no_library_is_imported
test_interrupts.py::test_an_interrupt_at_any_line[auto
test_interrupts.py::test_an_interrupt_at_any_line[everywhere
test_interrupts.py::test_an_interrupt_at_any_line[fresh
test_interrupts.py::test_an_interrupt_at_any_line[gather
test_interrupts.py::test_an_interrupt_at_any_line[peek
test_interrupts.py::test_an_interrupt_at_any_line[restart
test_interrupts.py::test_an_interrupt_at_any_line[run
test_interrupts.py::test_an_interrupt_at_any_line[status
test_install.py
test_kinds.py::test_library_objects
test_lifetime.py::test_a_second_notebook
test_lifetime.py::test_a_stalled_trial_all_reduce
test_lifetime.py::test_a_trial_all_reduce_with_a_wrong_sum
test_lifetime.py::test_losing_the_agent_or_the_reaper[reaper
test_lifetime.py::test_nothing_outlives_the_kernel[restart
test_lifetime.py::test_nothing_outlives_the_kernel[shutdown
test_lifetime.py::test_nothing_outlives_the_kernel[sigkill portably
test_lifetime.py::test_the_portable_paths
test_lightning.py::test_a_trainer_takes_the_pool[strategy
test_losing_a_host.py::test_a_cut_between
test_losing_a_host.py::test_a_relay_that_is_killed
test_losing_a_host.py::test_a_second_interrupt
test_map.py::test_what_is_done_is_kept_and_only_the_rest_runs[os.abort
test_more_libraries.py
test_one_rank_is_no_magic.py::test_a_random_notebook[(1,
test_output.py::TestOnOnePage::test_a_run_whose_kernel_was_restarted
test_output.py::TestOnOnePage::test_pdb
test_output.py::test_a_page_that_cannot_draw_the_widget_has_live_output[@
test_pages.py::test_a_forgotten_pool
test_pages.py::test_a_reload
test_pages.py::test_an_audit
test_pages.py::test_floods
test_pages.py::test_ranks_are_grouped
test_pages.py::test_watching_a_run_and_stopping_it[notebooks
test_patches.py::test_every_target
test_private_names.py::test_without_one
test_reaching_hosts.py::test_one_host_with_odd_paths
test_results_that_differ.py::test_the_hash_seed_is_the_kernels
test_same_values.py::test_one_rank_gives_the_same[compiled_by
test_same_values.py::test_one_rank_gives_the_same[pretrained_chat
test_same_values.py::test_one_rank_gives_the_same[pretrained_onto
test_same_values.py::test_one_rank_gives_the_same[pretrained_speech
test_same_values.py::test_one_rank_gives_the_same[pretrained_vision
test_selftest.py::test_a_pool_that_is_refused
test_selftest.py::test_a_wrong_sum
test_selftest.py::test_an_interrupt
test_sharding.py::test_fsdp2_over_tensor_parallel
test_sharding.py::test_when_a_rank_dies
test_sidebar.py::TestOnOnePage::test_a_double_click
test_sidebar.py::TestOnOnePage::test_a_line_leads
test_sidebar.py::TestOnOnePage::test_stop_acts_before
test_slurm.py::test_a_detached
test_slurm.py::test_an_exported
test_soak.py
test_stopping.py::test_a_rank_stopped_while_idle
test_stopping.py::test_a_rank_that_does_not_react_is_killed[SIGSTOP
test_stopping.py::test_an_import_that_has_to_be_broken_off
test_stopping.py::test_training_goes_on_after_an_interrupt[anywhere
test_trainer.py::test_f1_a_model_that_was_smoke_tested_in_the_kernel[False
test_trainer.py::test_f2
test_trainer.py::test_it_trains_again
test_two_hosts.py::test_random_notebooks
test_two_hosts.py::test_the_quickstart
test_view_parts.py::test_a_script_needs
test_view_text.py::test_a_million_lines_leave_a_small_notebook[--plain
test_views.py::test_debug_opens_the_failed_ranks_frames[colab
test_views.py::test_flags_and_commands_complete[colab
test_views.py::test_logs_outlive_a_crash_and_a_rehearsal_is_announced[colab
test_whole_steps.py::TestOnCpus::test_a_death[1
test_without_front_end.py::test_terminal_ipython
"""

SLOW_ON_GPUS = """
test_accelerate.py
test_audits.py::test_a_check_speaks_once
test_bare_machine.py::test_the_doctor_pairs
test_bare_machine.py::test_the_suite_runs_without_ipython
test_causes.py::test_a_dead_rank
test_correct_programs.py
test_detached.py
test_doctor.py
test_ending_a_pool.py::test_every_part_is_kept_and_goes_back_to_its_rank[%ddp st
test_fork_server.py::test_an_import_that_asks
test_frameworks_gpu.py
test_gpu.py::TestTwoNcclRanks
test_gpu.py::test_a_device_side_assert
test_gpu.py::test_cuda_tensors_visit
test_gpu.py::test_each_rank_is_on_its_own
test_gpu.py::test_optimizer_state_follows
test_gpu.py::test_shared_gpu
test_hangs.py::test_slow_work
test_interrupts.py
test_kaggle.py::test_it_equals_its_oracle_and_survives_faults[lora
test_kaggle.py::test_it_equals_its_oracle_and_survives_faults[quickstart
test_launch.py::test_a_card_that_is_lost_before
test_launch.py::test_a_card_that_is_lost_during_a_cell_is_the_cause[raises
test_launch.py::test_a_first_all_reduce
test_launch.py::test_a_pool_of_another_size
test_launch.py::test_a_replacement_pool
test_launch.py::test_libraries_can_read
test_launch.py::test_starting_cuda
test_launch.py::test_the_kernels_variables_cannot_undo_ours
test_lightning.py
test_memory.py::test_weights
test_nccl.py::test_a_call_from_before
test_nccl.py::test_split_groups
test_notebook_on_gpus.py::test_masked_gpus
test_notebook_on_gpus.py::test_ranks_deaf
test_pace.py::TestOnRanks::test_a_hang
test_pace.py::TestOnRanks::test_communication
test_pace.py::TestOnRanks::test_ranks_that
test_recovery.py::TestOnNccl::test_a_death[1
test_recovery.py::TestOnNccl::test_steps_in_a_cuda_graph[interrupt-1000000
test_recovery.py::TestOnNccl::test_with_no_clean_replica
test_profile.py::test_five_steps_of_every_rank_are_on_one_clock[1
test_selftest.py
test_sharding.py::test_a_stop_half_way_through_a_step_leaves_no_trace[subgroup
test_sharding.py::test_a_stop_half_way_through_a_step_leaves_no_trace[tensor
test_sharding.py::test_a_stop_half_way_through_a_step_leaves_no_trace[zero
test_sidebar.py::test_a_stop_says_that
test_threads.py::test_a_thread_that
test_threads.py::test_a_timeout
test_threads.py::test_an_unrelated
test_trainer.py::test_an_interrupt_of_healthy
test_trainer.py::test_f
test_trainer.py::test_with_lora
test_where.py
"""

# Before torch 2.8: one hang is not proven, DDP's collectives have no names, nor has gloo's
# thread, and FSDP2 does not run on CPUs.
FROM_TORCH_2_8 = """
test_hangs.py::test_a_hang_is_named[uneven batches, then a barrier
test_hangs.py::test_a_hang_is_named[in DDP's constructor
test_hangs.py::test_a_hang_is_named[in a buffer broadcast
test_hangs.py::test_a_data_set_that_does_not_split
test_lifetime.py::test_gloos_loop
test_whole_steps.py::TestOnCpus::test_sharded_training
"""

# They stand for a future torch. Old releases have their names, and nothing in their place.
NOT_BEFORE_TORCH_2_8 = "test_private_names.py::test_without_"

# They test the stand-in for NCCL through what only torch's first NCCL backend does.
BEFORE_TORCH_2_15 = """
test_machine.py::test_a_network_error_is_reported_by_the_work
test_machine.py::test_an_abort_waits_for_other_groups_kernels
test_machine.py::test_two_ranks_on_one_card_are_refused
"""


def is_slow(item, on_gpus):
    return "[ipykernel6" in item.nodeid or is_among(item, SLOW + SLOW_ON_GPUS * on_gpus)


def is_for_other_releases(item):
    is_too_old = TORCH < (2, 8) and is_among(item, NOT_BEFORE_TORCH_2_8)
    return is_too_old or (TORCH >= (2, 15) and is_among(item, BEFORE_TORCH_2_15))


def is_among(item, listing):
    beginnings = tuple(filter(None, listing.splitlines()))
    return f"{item.path.name}::{item.nodeid.partition('::')[2]}".startswith(beginnings)
