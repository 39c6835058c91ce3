"""One large request does not keep a small one waiting."""

import pytest

from shardwright import Request

ENDLESS = {"max_tokens": 150, "ignore_eos": True, "temperature": 0}


def enqueue(engine, group, prompt, **settings):
    return engine.enqueue(engine.prompts.admit(Request(prompt, **settings)), None, False, group)


def steps_until(engine, *answers):
    steps = 0
    while not all(answer.completion.finish_reason for answer in answers):
        engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize(("batch", "pages"), [(4, 40), (16, 9)], ids=["batch", "cache"])
def test_many_choices_give_up_a_place(shop, llama, batch, pages):
    with shop.engine(f"limits.max_batch_size={batch}", cache_pages=pages) as engine:
        expected = engine.generate(Request([3] * 70, **ENDLESS | {"max_tokens": 30})).token_ids
        large = [enqueue(engine, 0, [3] * 70, **ENDLESS) for _ in range(20)]
        for _ in range(5):
            engine.step()
        small = enqueue(engine, 1, [4] * 70, max_tokens=3, ignore_eos=True)
        assert steps_until(engine, small) <= 7
        assert engine.stats.preemptions
        while len(large[3].completion.token_ids) < 30:
            engine.step()
        assert large[3].completion.token_ids[:30] == expected


def test_long_prompts_lend_part_of_each_step(shop, llama):
    prompts = [[n % 200 + first for n in range(480)] for first in (1, 2)]
    settings = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
    with shop.engine("limits.max_batch_tokens=16") as engine:
        long = [enqueue(engine, n, prompt, **settings) for n, prompt in enumerate(prompts)]
        engine.step()
        small = enqueue(engine, 2, [4] * 8, **settings | {"max_tokens": 3})
        assert steps_until(engine, small) == 3
        assert steps_until(engine, *long) <= 2 * 480 / 16 + 1, "no step is left half empty"
        expected = engine.generate(prompts, **settings)
    assert [one.completion.token_ids for one in long] == [one.token_ids for one in expected]
