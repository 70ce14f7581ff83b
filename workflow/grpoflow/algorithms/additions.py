"""`train.add_trajectories`: completions that join a group without having been sampled for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from grpoflow.algorithms.own import OwnFunctions
from grpoflow.core.episodes import Episode
from grpoflow.core.records import Batch, Completion, Example, Floats, Group, RolloutGroup, Sample, Trajectory, optional
from grpoflow.errors import UserError

if TYPE_CHECKING:
    from grpoflow.models.renderer import Renderer

KEY = "add_trajectories"


def scored_rows(rollouts: RolloutGroup, rewards_G: Floats) -> list[dict[str, Any]]:
    """The sampled rollouts as plain values, which the function can keep and later return as they are."""
    return [
        {
            "prompt_id": rollouts.group.example.id,
            "reward": optional(reward),
            "text": said.text,
            "token_ids": list(said.token_ids),
            "logprobs": list(row.logprobs or ()),
            "truncated": said.truncated,
            "episode": said.episode and asdict(said.episode),
        }
        for said, row, reward in zip(rollouts.group.completions, rollouts.trajectories, rewards_G, strict=True)
        if not row.added
    ]


def ask_for_additions(own: OwnFunctions, examples: Sequence[Example], batch: Batch) -> list[list[dict[str, Any]]]:
    """For each prompt, what the function adds. A text alone stands for `{"text": text}`."""
    given = {"prompt_ids": [example.id for example in examples], "scored": own.memory.scored}
    own.memory.scored = []
    returned = own.call(KEY, batch.step, given, own.about(examples), batch.rounds)
    is_list = isinstance(returned, list | tuple) and all(isinstance(each, list | tuple) for each in returned)
    if not is_list or len(returned) != len(examples):
        wanted = f"a list of completions, which may be empty, for each of the {len(examples)} prompts"
        raise UserError(f"{own.target(KEY)} returned {returned!r:.60}, not {wanted}")
    found = [[{"text": each} if isinstance(each, str) else each for each in added] for added in returned]
    for each in (each for added in found for each in added):
        if not (isinstance(each, dict) and ("token_ids" in each or isinstance(each.get("text"), str))):
            wanted = "a text, or a dict with `text` or `token_ids`"
            raise UserError(f"{own.target(KEY)} added {each!r:.60}, not {wanted}")
    return found


def extended(
    own: OwnFunctions, renderer: "Renderer", batch: Batch, groups: Sequence[RolloutGroup]
) -> list[RolloutGroup]:
    """The groups with what the function adds to each."""
    found, additions = [], ask_for_additions(own, [each.group.example for each in groups], batch)
    own.logged.log("added_trajectories", sum(map(len, additions)))
    for each, added in zip(groups, additions, strict=True):

        def refuse(cause: str, example: Example = each.group.example) -> UserError:
            return UserError(f"{own.target(KEY)} added a completion of {example.prompt[:60]!r} that {cause}")

        rollouts = [_rollout(given, each, renderer, own.arm.train.max_tokens, refuse) for given in added]
        group = Group(each.group.example, [*each.group.completions, *(said for said, _ in rollouts)])
        found.append(RolloutGroup(group, [*each.trajectories, *(row for _, row in rollouts)]))
    return found


def _rollout(
    given: dict[str, Any],
    group: RolloutGroup,
    renderer: "Renderer",
    max_tokens: int,
    refuse: Callable[[str], UserError],
) -> tuple[Completion, Trajectory]:
    first = group.trajectories[0]
    if given.get("prompt_id", group.group.example.id) != group.group.example.id:
        raise refuse("was written for another prompt")
    try:
        begun = group.group.example.begun
        ids = tuple(map(int, given["token_ids"])) if "token_ids" in given else renderer.reply_ids(given["text"], begun)
        logprobs = None if given.get("logprobs") is None else tuple(map(float, given["logprobs"]))
    except (TypeError, ValueError):
        raise refuse("has `token_ids` or `logprobs` which are no list of numbers") from None
    if not ids or not all(0 <= token < renderer.vocabulary for token in ids):
        raise refuse(f"needs at least one token, and only ids from 0 to {renderer.vocabulary - 1}")
    if logprobs is not None and (len(logprobs) != len(ids) or not all(-math.inf < each <= 0 for each in logprobs)):
        raise refuse(f"needs a finite log-probability of at most 0 for each of its {len(ids)} tokens, or none")
    if group.group.completions[0].episode:
        if not given.get("episode"):
            raise refuse("has no turns; in a task with turns, only rows of `scored` can be added")
        episode = Episode.from_record(given["episode"])
        said, tokens, mask = (
            Completion(given["text"], given["truncated"], ids, episode),
            episode.token_ids,
            episode.loss_mask,
        )
    else:
        ids, logprobs = ids[:max_tokens], logprobs and logprobs[:max_tokens]
        said = renderer.completion(Sample(0, list(ids), [], truncated=ids[-1] not in renderer.stop_ids))
        tokens = first.token_ids[: first.prompt_length] + ids
        mask = (False,) * first.prompt_length + (True,) * len(ids)
    return said, Trajectory(tokens, mask, logprobs, first.version, said.truncated, added=True)
