"""`shardwright serve` with other limits than the engine was built with."""

from test_serving import serving


def test_the_load_flags_set_the_servers_capacity_and_context(shop, llama):
    engine = shop.build("limits.max_seq_len=32").engine
    flags = ("--max-seq-len", "100", "--max-batch-size", "3", "--dp", "2", "--max-queue", "1")
    with serving(engine, *flags, "--kv-dtype", "int8") as server:
        assert server.ask("/health")[1]["capacity"] == 3 * 2 + 1
        assert server.client.models.retrieve("model").max_model_len == 100
        # Integers past 64 bits cross both sockets: to the engine's process, and to its ranks.
        body = {"prompt": [1] * 90, "ignore_eos": True, "max_tokens": 10, "seed": 10**30}
        status, reply = server.ask("/v1/completions", body)
        assert (status, reply["usage"]["total_tokens"]) == (200, 100)
        assert server.ask("/v1/completions", {"prompt": [1] * 100})[0] == 400
