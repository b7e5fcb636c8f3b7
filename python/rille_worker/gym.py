"""Gymnasium's environments. Each request steps or resets many copies."""

from __future__ import annotations

import atexit
import math
import sys
from pathlib import Path
from typing import Any

from rille_worker import seeds
from rille_worker.files import Refusal

# For an action without a bound. It is the largest that Rille takes.
UNBOUNDED = 1e37

# Lists of copies, by the number that Rille gave them.
batches: dict[int, list] = {}


def make(name: str) -> Any:
    if str(Path.cwd()) not in sys.path:  # for the module of `module:Env-v0`
        sys.path.insert(0, str(Path.cwd()))
    try:
        import gymnasium
    except ModuleNotFoundError as error:
        raise Refusal(f"{error} in {sys.executable}; install it, or name another Python in RILLE_PYTHON") from None
    try:
        return gymnasium.make(name)
    except gymnasium.error.Error as error:
        raise Refusal(str(error)) from None


def is_discrete(space: Any, what: str) -> bool:
    from gymnasium import spaces

    if not isinstance(space, (spaces.Box, spaces.Discrete)):
        advice = "gymnasium.wrappers.FlattenObservation" if what == "observations" else "an ActionWrapper"
        raise Refusal(f"its {what} are {space}, but must be a Box or a Discrete; register it wrapped in {advice}")
    return isinstance(space, spaces.Discrete)


def describe(name: str) -> dict:
    with make(name) as env:
        seen, actions = env.observation_space, env.action_space
        fields = {"observation_size": int(seen.n if is_discrete(seen, "observations") else math.prod(seen.shape))}
        if env.spec.max_episode_steps:
            fields["max_steps"] = env.spec.max_episode_steps
        if is_discrete(actions, "actions"):
            return {**fields, "action_count": int(actions.n)}
        if actions.dtype.kind != "f":
            raise Refusal(f"its actions are {actions}, but a Box of actions must hold floats")
        low = [max(bound, -UNBOUNDED) for bound in actions.low.ravel().tolist()]
        high = [min(bound, UNBOUNDED) for bound in actions.high.ravel().tolist()]
        return {**fields, "action_low": low, "action_high": high}


def finite(numbers: list, copy: int, what: str) -> list:
    if not all(map(math.isfinite, numbers)):
        raise Refusal(f"copy {copy}: {what} is not finite")
    return numbers


def observed(env: Any, observation: Any, copy: int) -> list:
    """Flat, and one-hot if it is discrete."""
    from gymnasium import spaces

    flat = spaces.flatten(env.observation_space, observation).astype(float)
    return finite(flat.tolist(), copy, "the observation")


def step_one(env: Any, action: Any, copy: int) -> list:
    import numpy

    space = env.action_space
    if isinstance(action, list):
        action = numpy.array(action, dtype=space.dtype).reshape(space.shape)
    else:
        action += int(space.start)
    observation, reward, terminated, truncated, _ = env.step(action)
    reward = finite([float(numpy.asarray(reward).item())], copy, "the reward")[0]
    return [observed(env, observation, copy), reward, bool(terminated), bool(truncated)]


def create(name: str, number: int, count: int) -> None:
    batches[number] = [make(name) for _ in range(count)]


def reset(number: int, episodes: list[dict]) -> list:
    """Starts episodes, takes the actions that they have had so far, and gives their observations."""
    observations = []
    for episode in episodes:
        copy = episode["copy"]
        env = batches[number][copy - 1]
        seeds.use(episode["seed"])  # for an environment that draws from the global generators
        observation = observed(env, env.reset(seed=episode["seed"])[0], copy)
        is_over = False
        for action in episode["actions"]:
            if is_over:  # it has gone another way than before
                observation = []
                break
            observation, _, terminated, truncated = step_one(env, action, copy)
            is_over = terminated or truncated
        observations.append(observation)
    return observations


def step(number: int, actions: list) -> list:
    return [step_one(env, action, i + 1) for i, (env, action) in enumerate(zip(batches[number], actions))]


def close(number: int) -> None:
    for env in batches.pop(number):
        env.close()


@atexit.register
def close_all() -> None:
    for number in list(batches):
        close(number)


HANDLERS = [describe, create, reset, step, close]
