"""The KV connector: vLLM's prefix cache, continued in a block cache that engines share."""
