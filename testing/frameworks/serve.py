"""Generates text with vLLM on two ranks, and prints the tokens and their rate.

With two hosts, each worker pretends to be on its own. Gloo uses TCP in any case.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
    TUTTI_SECRET="only this network can reach the job",
)
# The workers import this file too.
if sys.argv[2] == "2":
    os.environ["TUTTI_HOST_ID"] = multiprocessing.current_process().name

if __name__ == "__main__":
    import vllm

    model = vllm.LLM(
        sys.argv[1],
        tensor_parallel_size=2,
        enforce_eager=True,
        dtype="float32",
        max_model_len=256,
        kv_cache_memory_bytes=256 << 20,
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    prompts = ["The ranks of a job", "An allreduce is", "Once upon a time"]
    model.generate(prompts[0], sampling, use_tqdm=False)
    began = time.monotonic()
    tokens = [model.generate(prompt, sampling, use_tqdm=False)[0].outputs[0].token_ids for prompt in prompts]
    rate = sum(map(len, tokens)) / (time.monotonic() - began)
    jobs = json.loads(subprocess.check_output(["tutti", "status", "--json"]))["jobs"]
    hosts = {rank["hostname"] for job in jobs for rank in job["stragglers"]}
    print("result:", json.dumps({"tokens": tokens, "rate": rate, "hosts": len(hosts)}), flush=True)
