"""Run a policy on a pool, drawing each prompt's candidates in order."""

from dataclasses import replace

import numpy as np

from expost.router.offline.pool import Pool
from expost.router.policy.compiled import CompiledPolicy
from expost.router.selection.factory import create_state
from expost.router.selection.fallback import FallbackState
from expost.router.selection.records import Observation, Outcomes, Stop
from expost.router.selection.state import ALL_PROMPTS, SelectionState
from expost.stats.arrays import Bools, Floats, Ints

# Bounds the memory of `skip_primary`, which copies a prompt's state for every bin.
SKIP_CHUNK_PROMPT_COUNT = 1024


def search_pool(
    compiled: CompiledPolicy,
    pool: Pool,
    wave: int = 1,
    seed: int = 0,
    out_of_scope: Bools | bool = False,
    incremental: bool = False,
) -> SelectionState:
    """Draw candidates a wave at a time, until the policy stops for every prompt.

    Args:
        compiled: The policy.
        pool: The candidates, in the order of drawing.
        wave: The wave size, where the policy sets none.
        seed: Seeds `soft_best_of_n`.
        out_of_scope: Which prompts' candidates come from another generator than the tuning pool's.
        incremental: Whether to simulate streamed requests, which commit to a passing prefix.
    """
    policy = compiled.policy
    wave = policy.wave or wave
    state = create_state(compiled, len(pool), np.random.default_rng(seed))
    state.mark_out_of_scope(np.broadcast_to(out_of_scope, len(pool)))
    has_primary = pool.sizes > 0
    is_greedy_first = np.full(len(pool), policy.draws_greedy_first)
    is_greedy_first[has_primary] = pool.greedy[pool.starts[has_primary]]
    is_skipped = np.zeros(len(pool), dtype=bool)
    if isinstance(state, FallbackState):
        is_skipped = _fall_back_at_once(state, pool, is_greedy_first)
    state.interrupt(~(has_primary | is_skipped), Stop.NO_MORE)
    prompts = np.flatnonzero(has_primary & ~is_skipped)
    is_first_alone = incremental | (is_greedy_first[prompts] & compiled.stops_early)
    wave_sizes = np.where(is_first_alone, 1, wave)
    while len(prompts):
        sizes, starts = pool.sizes[prompts], state.samples[prompts]
        ends = np.minimum(starts + wave_sizes, policy.max_samples)
        is_final_wave = np.minimum(sizes, policy.max_samples) <= ends
        cancel_below = state.get_cancel_thresholds(prompts, is_final_wave)
        can_release = incremental & (ends - starts == 1)
        counts = np.minimum(ends, sizes) - starts
        for offset in range(int(counts.max())):
            has = counts > offset
            _draw(state, pool, prompts[has], cancel_below[has], can_release[has], wave)
        continues = state.update_stop_reasons(prompts, wave)
        is_exhausted = sizes < ends + continues
        state.interrupt(prompts[is_exhausted], Stop.NO_MORE)
        prompts, wave_sizes = prompts[continues & ~is_exhausted], np.array(wave)
    if isinstance(state, FallbackState):
        observe_fallback_candidates(state, pool, np.flatnonzero(state.needs_fallback(ALL_PROMPTS)))
    return state


def _fall_back_at_once(state: FallbackState, pool: Pool, is_greedy_first: Bools) -> Bools:
    """Return which prompts get the fallback generator's candidate and no other."""
    state.can_fall_back &= pool.fallback is not None
    if pool.fallback is None or not state.compiled.can_skip_primary:
        return np.zeros(len(pool), dtype=bool)
    if pool.prompt_scores is not None:
        state.observe_prompt(ALL_PROMPTS, pool.prompt_scores)
    for start in range(0, len(pool), SKIP_CHUNK_PROMPT_COUNT):
        chunk = slice(start, start + SKIP_CHUNK_PROMPT_COUNT)
        skips = state.skip_primary(chunk, is_greedy_first[chunk])
        observe_fallback_candidates(state, pool, start + np.flatnonzero(skips))
    return state.used_fallback.copy()


def observe_fallback_candidates(state: FallbackState, pool: Pool, prompts: Ints) -> None:
    """Draw the fallback candidate of each of `prompts`. One that has none counts as a failure."""
    if (fallback := pool.fallback) is None:
        return
    has_candidate = fallback.sizes[prompts] > 0
    state.record_fallback_failure(prompts[~has_candidate])
    if len(prompts := prompts[has_candidate]):
        never = np.zeros(len(prompts))
        observation, _ = observe_candidates(
            state.compiled, fallback, fallback.starts[prompts], never
        )
        state.observe_fallback(prompts, replace(observation, greedy=False))


def decide_pool(
    compiled: CompiledPolicy,
    pool: Pool,
    wave: int = 1,
    seed: int = 0,
    out_of_scope: Bools | bool = False,
    incremental: bool = False,
) -> Outcomes:
    """Return the outcomes of `search_pool`."""
    return search_pool(compiled, pool, wave, seed, out_of_scope, incremental).get_outcomes()


def observe_candidates(
    compiled: CompiledPolicy, pool: Pool, candidates: Ints, cancel_below: Floats
) -> tuple[Observation, Ints]:
    """Return what the router sees of `candidates`, and how many prefix checks each one passes."""
    observation = Observation(
        scores=pool.scores[candidates],
        allowed=pool.allowed[candidates],
        tokens=pool.tokens[candidates],
        cut_off=pool.cut_off[candidates],
        uncertifiable=pool.uncertifiable[candidates],
        greedy=pool.greedy[candidates],
        repeated=pool.repeated[candidates],
        partial=pool.cancelled[candidates],
        answer_ids=pool.answer_ids[candidates],
    )
    if pool.prefixes is None:
        return observation, np.zeros(len(candidates), dtype=np.int64)
    starts, check_counts = pool.prefix_ranges[candidates].T
    thresholds = np.where(observation.greedy, 0.0, cancel_below)
    checks, owners = pool.get_checks(candidates)
    is_low = compiled.aggregate_scores(pool.prefixes.scores[checks]) < thresholds[owners]
    cancelled, first_low = np.unique(owners[is_low], return_index=True)
    final_checks = checks[is_low][first_low]
    observation.scores[cancelled] = pool.prefixes.scores[final_checks]
    observation.tokens[cancelled] = pool.prefixes.tokens[final_checks]
    observation.allowed[cancelled] = False
    observation.partial = observation.partial | np.isin(np.arange(len(candidates)), cancelled)
    check_counts[cancelled] = final_checks - starts[cancelled]
    return observation, check_counts


def _draw(
    state: SelectionState,
    pool: Pool,
    prompts: Ints,
    cancel_below: Floats,
    can_release: Bools,
    wave: int,
) -> None:
    candidates = pool.starts[prompts] + state.samples[prompts]
    observation, check_counts = observe_candidates(state.compiled, pool, candidates, cancel_below)
    if can_release.any():
        _release_prefixes(state, pool, prompts, candidates, check_counts * can_release, wave)
        # A candidate that was committed to is never cancelled.
        cancel_below = np.where(state.released[prompts], 0.0, cancel_below)
        observation, _ = observe_candidates(state.compiled, pool, candidates, cancel_below)
    state.observe(prompts, observation)


def _release_prefixes(
    state: SelectionState,
    pool: Pool,
    prompts: Ints,
    candidates: Ints,
    check_counts: Ints,
    wave: int,
) -> None:
    """Commit each prompt to its candidate at the first of `check_counts` prefixes that passes."""
    for position in range(int(check_counts.max())):
        assert pool.prefixes is not None
        is_active = (check_counts > position) & ~state.released[prompts]
        active, active_prompts = candidates[is_active], prompts[is_active]
        checks, unflagged = pool.prefix_ranges[active, 0] + position, np.zeros(len(active), bool)
        truncated, flagged = pool.prefixes.truncated, pool.prefixes.out_of_distribution
        observation = Observation(
            scores=pool.prefixes.scores[checks],
            allowed=~(unflagged if flagged is None else flagged[checks]),
            tokens=np.zeros(len(active)),
            uncertifiable=unflagged if truncated is None else truncated[checks],
            greedy=pool.greedy[active],
            partial=True,
        )
        passes, probability = state.assess_prefix(active_prompts, observation, wave)
        state.commit(active_prompts[passes], probability[passes])
