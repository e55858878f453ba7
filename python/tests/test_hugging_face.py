"""Hugging Face's tools in Gloo's place, and the examples that use its models. The models are tiny and made here."""

import contextlib
import io
import os
import re
import runpy
import socket
import sys

import _tutti_ccl_torch_hook as hook
import pytest
import torch
import torch.distributed as dist
from jobs import PACKAGE, fork
from torch_jobs import calls

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
tokenizers = pytest.importorskip("tokenizers")
# These load lazily, and ranks should find them loaded.
Trainer, GPT2, Llama = transformers.Trainer, transformers.GPT2LMHeadModel, transformers.LlamaForCausalLM
AutoModel, AutoTokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.GPT2Tokenizer({it: at for at, it in enumerate([*letters, "<|endoftext|>"])}, [])
    tokenizer.chat_template = "{{ messages[0].content }}"
    common = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.3}
    torch.manual_seed(0)
    gpt2 = transformers.GPT2Config(n_embd=16, n_head=4, n_layer=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **common)
    llama = transformers.LlamaConfig(
        hidden_size=24, intermediate_size=24, num_attention_heads=3, num_hidden_layers=2, **common
    )
    for name, model in ("gpt2", GPT2(gpt2)), ("llama", Llama(llama)):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def printed(folder, size, program, as_gloo=False):
    """What `program` prints on rank 0 of a job with torchrun's environment."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

        def body(place):
            # The first rank serves the store, as torchrun's agent would.
            if place.rank == 0:
                place.store = dist.TCPStore(
                    "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno()
                )
            os.environ.update(
                RANK=str(place.rank), LOCAL_RANK=str(place.rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
            )
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
            if as_gloo:
                os.environ["TUTTI_AS_GLOO"] = "1"
                hook.autoload()
            destroy = dist.destroy_process_group

            def check_and_destroy():
                backend = dist.group.WORLD._get_backend(torch.device("cpu"))
                if as_gloo or dist.get_backend() == "tutti":
                    assert calls() > 1
                else:
                    assert isinstance(backend, dist.ProcessGroupGloo)
                place.meet("ended")
                destroy()

            dist.destroy_process_group = check_and_destroy
            with contextlib.redirect_stdout(io.StringIO()) as output:
                program()
            assert not dist.is_initialized()
            (folder / f"printed.{place.rank}").write_text(output.getvalue())

        fork(size, body)
    return (folder / "printed.0").read_text()


def example(name, *arguments):
    def program():
        sys.argv = [name, *map(str, arguments)]
        runpy.run_path(str(PACKAGE / "examples" / name))

    return program


def losses(output):
    found = [float(it) for it in re.findall(r"loss (\S+)", output)]
    assert len(found) >= 3
    return found


def test_the_example_of_data_parallel_training(models, tmp_path):
    program = lambda *more: example("data_parallel.py", "--model", models / "gpt2", "--steps", 3, *more)
    wanted = losses(printed(tmp_path, 2, program("--backend", "gloo")))
    assert losses(printed(tmp_path, 2, program())) == pytest.approx(wanted, abs=1e-4)


def test_the_example_of_tensor_parallel_inference(models, tmp_path):
    model, tokenizer = AutoModel.from_pretrained(models / "gpt2"), AutoTokenizer.from_pretrained(models / "gpt2")
    prompt = tokenizer("tutti", return_tensors="pt")
    tokens = model.generate(**prompt, min_new_tokens=9, max_new_tokens=9, repetition_penalty=1.2)
    program = example("tensor_parallel.py", "--model", models / "gpt2", "--prompt", "tutti", "--tokens", 9)
    assert f"text: {tokenizer.decode(tokens[0])!r}" in printed(tmp_path, 2, program)


def test_the_tensor_parallelism_of_transformers(models, tmp_path):
    program = example("in_place_of_gloo.py", "--model", models / "llama", "--tokens", 6)
    gloo, tutti = (printed(tmp_path, 3, program, as_gloo).partition("text: ")[2] for as_gloo in (False, True))
    assert gloo and tutti == gloo


def test_trainer_and_accelerate(models, tmp_path):
    samples = torch.randint(256, (12, 8), generator=torch.Generator().manual_seed(0))

    def program():
        settings = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2, "logging_steps": 1}
        settings = transformers.TrainingArguments(tmp_path, num_train_epochs=1, save_strategy="no", **settings)
        rows = [{"input_ids": it, "labels": it} for it in samples]
        trainer = Trainer(AutoModel.from_pretrained(models / "gpt2"), settings, train_dataset=rows)
        trainer.train()
        print(*(f"loss {entry['loss']}" for entry in trainer.state.log_history if "loss" in entry))
        assert trainer.accelerator.gather(torch.tensor([dist.get_rank()])).tolist() == [0, 1]
        assert accelerate.utils.gather_object([dist.get_rank()]) == [0, 1]
        dist.destroy_process_group()

    gloo, tutti = (losses(printed(tmp_path, 2, program, as_gloo)) for as_gloo in (False, True))
    assert tutti == pytest.approx(gloo, abs=1e-4)
