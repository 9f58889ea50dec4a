from vllm.logger import init_logger

# Under vLLM's own logger, so that the lines go where its lines go.
logger = init_logger("vllm.tensorshm")
