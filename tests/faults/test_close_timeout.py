"""Each env has its own time to close, and one that is cut off is named."""

import contextlib
import signal
import threading
import time
from pathlib import Path

import gymnasium
import pytest
from envs import Counter, Faulty, Saving, count_closed
from helpers import (
    KILLED_CODE,
    assert_same,
    eventually,
    needs,
    run_script,
    signal_own_process,
    step,
    windows,
    within,
)

from gym3lite import (
    AsynchronousWrapper,
    AsyncVectorEnv,
    CachedEnvWrapper,
    ConcatEnv,
    FromGymEnv,
    SubprocEnv,
    SubprocError,
    SubprocTimeoutError,
    vectorize_gym,
)

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]


def saving(*seconds, **options):
    kwargs = [{"seconds": duration} for duration in seconds]
    return vectorize_gym(len(kwargs), Saving, kwargs, num_workers=1, **options)


def test_each_env_gets_the_whole_close_timeout(caplog):
    saving(*[0.6] * 8, close_timeout=3).close()
    assert (count_closed(), caplog.messages) == (8, [])


def test_each_env_gets_the_whole_close_timeout_after_the_caller_is_killed():
    code = """
        import os, envs, gym3lite
        env = gym3lite.vectorize_gym(2, envs.Saving, dict(seconds=2), num_workers=1)
        os.kill(os.getpid(), 9)
    """
    run_script(code, KILLED_CODE)  # it returns when the workers have let go of its pipes
    assert count_closed() == 2


@windows
def test_later_envs_are_closed_after_one_hangs_in_close(caplog):
    with pytest.raises(SubprocTimeoutError) as caught:
        saving(1000, 0, 1000, 0, close_timeout=0.5).close()
    assert count_closed() == 2
    assert [str(caught.value), *caplog.messages] == [
        f"env {row} timed out in close() after 0.5 s: raise close_timeout [Saving]"
        for row in (0, 2)
    ]


@pytest.mark.parametrize("fault", ["gil", "segfault"])
def test_the_envs_that_end_with_their_worker_are_named(fault, caplog):
    kwargs = [{}, {"fault": fault, "when": "close"}, {}]
    with pytest.raises(SubprocError) as caught:
        vectorize_gym(3, Faulty, kwargs, num_workers=1, close_timeout=0.5).close()
    assert [str(caught.value), *caplog.messages][-1].startswith(
        "envs 1 to 2 did not finish close()"
    )


class SlowToStepAndSave(Saving):
    def step(self, action):
        Path("stepping").touch()
        time.sleep(4)
        Path("stepped").touch()
        return super().step(action)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_step_under_way_and_then_close_each_get_the_close_timeout(is_interrupted, caplog):
    with (
        contextlib.suppress(KeyboardInterrupt),
        SubprocEnv(SlowToStepAndSave, {"seconds": 2}) as env,
    ):
        env.act([0])
        assert eventually(Path("stepping").exists)
        if is_interrupted:  # then nobody wants the step any more
            raise KeyboardInterrupt
    assert (count_closed(), caplog.messages) == (1, [])
    assert is_interrupted or Path("stepped").exists()


def test_a_script_that_ends_by_an_exception_does_not_wait_long_for_a_hung_step():
    code = """
        import envs, gym3lite
        env = gym3lite.SubprocEnv(envs.Faulty, dict(fault="hang", when="step"), close_timeout=1000)
        env.act([0])
        raise ValueError
    """
    run_script(code, 1)
    assert count_closed() == 1


def test_the_drop_ins_close_takes_a_timeout_for_its_pending_step():
    envs = AsyncVectorEnv([lambda: Faulty("hang", "step")], close_timeout=1000)
    envs.reset()
    envs.step_async([0])
    with pytest.warns(UserWarning, match="pending"):
        envs.close(timeout=0.1)
    assert count_closed() == 1


def test_a_timed_out_worker_that_cannot_close_is_named(caplog):
    with SubprocEnv(Faulty, {"fault": "gil", "when": "step"}, timeout=0.5) as env:
        with pytest.raises(SubprocTimeoutError):
            step(env)
    assert caplog.messages == ["env 0 did not finish close(): its worker was ended"]


@pytest.mark.parametrize("max_restarts", [0, 1])
@pytest.mark.parametrize("fault", ["sys.exit", "hang"])
def test_the_other_envs_of_a_lost_worker_get_time_to_close(fault, max_restarts, caplog):
    kwargs = [{"seconds": 0, "fault": fault, "when": "step"}, *[{"seconds": 0.6}] * 2]
    options = {"num_workers": 1, "timeout": 1, "max_restarts": max_restarts}
    with vectorize_gym(3, Saving, kwargs, **options) as env:
        with contextlib.nullcontext() if max_restarts else pytest.raises(SubprocError):
            step(env)
        assert count_closed() == 3 or not max_restarts  # an error does not wait for them
    assert (count_closed(), len(caplog.messages)) == (3 + 3 * max_restarts, max_restarts)


def test_a_thread_that_never_ends_is_cut_off_and_logged(caplog):
    def make():
        threading.Thread(target=time.sleep, args=[1000]).start()
        return Counter()

    with within(5):
        SubprocEnv(make, close_timeout=1).close()
    assert caplog.messages == ["a thread or an exit handler of env 0 was cut off after 2.5 s"]


def test_close_waits_for_a_thread_that_is_still_working(caplog):
    class Uploading(Faulty):
        def close(self):
            threading.Thread(target=self.upload).start()

        def upload(self):
            time.sleep(4)
            super().close()

    SubprocEnv(Uploading).close()
    assert (count_closed(), caplog.messages) == (1, [])


def test_ctrl_c_during_close_ends_all_workers_at_once(caplog, no_leaks):
    def interrupt():
        eventually(Path("saving").exists)
        signal_own_process(signal.SIGINT)

    env = ConcatEnv([saving(1000, 1000), saving(1000)])
    (thread := threading.Thread(target=interrupt)).start()
    with within(0), pytest.raises(KeyboardInterrupt):
        env.close()
    thread.join()
    assert not no_leaks.processes()
    assert [text.partition(" did not")[0] for text in caplog.messages] == ["envs 0 to 1", "env 2"]


@needs("moviepy", "imageio")
def test_videos_that_take_long_to_write_are_whole():
    import imageio.v3

    class SlowDisk(gymnasium.wrappers.RecordVideo):
        def stop_recording(self):
            time.sleep(1)
            super().stop_recording()

    def make(folder):
        return SlowDisk(Counter(length=99, render_mode="rgb_array"), folder, lambda episode: True)

    kwargs = [{"folder": str(row)} for row in range(4)]
    with vectorize_gym(4, make, kwargs, num_workers=1) as env:
        for _ in range(9):
            step(env)
    with vectorize_gym(1, make, {"folder": "here"}, use_subproc=False) as env:
        for _ in range(9):
            step(env)
    videos = [imageio.v3.imread(path) for path in Path().glob("*/*.mp4")]
    assert_same(videos, [imageio.v3.imread(next(Path("here").glob("*.mp4")))] * 5)


def test_an_asynchronous_wrapper_applies_its_queued_actions_before_it_closes():
    inner = Counter(length=99, pause=0.3)
    with AsynchronousWrapper(FromGymEnv(inner), close_timeout=2) as env:
        for _ in range(10):
            env.act([0])
    assert inner.steps == 10


def test_an_asynchronous_wrapper_drops_its_queue_on_ctrl_c():
    inner = Counter(length=99, pause=0.3)
    with contextlib.suppress(KeyboardInterrupt), AsynchronousWrapper(FromGymEnv(inner)) as env:
        for _ in range(20):
            env.act([0])
        raise KeyboardInterrupt
    assert inner.steps < 20


def test_an_asynchronous_wrapper_says_what_a_slow_action_has_cost():
    env = AsynchronousWrapper(vectorize_gym(1, Faulty, {"pause": 1}, False, close_timeout=0.1))
    for _ in range(3):
        env.act([0])
    with pytest.raises(TimeoutError, match=r"over 0.1 s, so close\(\) has dropped 3 actions"):
        env.close()
    assert count_closed() == 1


def test_an_asynchronous_wrapper_raises_the_error_of_its_last_action():
    env = AsynchronousWrapper(FromGymEnv(Faulty("raise", "step")))
    env.act([0])
    with pytest.raises(KeyError, match="broken on purpose"):
        env.close()
    assert count_closed() == 1


def test_a_cached_env_closes_an_instance_that_is_in_a_slow_reset():
    env = CachedEnvWrapper([Faulty(), Faulty(reset_pause=2)])
    env.reset()
    time.sleep(0.2)
    env.close()
    assert count_closed() == 2
