"""Under Hugging Face's Trainer and Lightning, a run is that of a plain loop of the right length."""

import json

import pytest
import torch

import lopt.torch
from lopt.torch import Pretrained
from tests.pytorch.support import flat, loss_of, network, train

pytestmark = pytest.mark.heavy
ROWS = [{"input_ids": [i % 7, (3 * i) % 11, i % 5], "labels": i % 7 % 2} for i in range(44)]
NUM_STEPS = 9  # Three epochs of six batches, in pairs.


def classifier(with_lora):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 24}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.BertForSequenceClassification(config)
    if not with_lora:
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))


def trainer_for(model, folder, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder, gradient_accumulation_steps=2, logging_steps=1, save_steps=4, disable_tqdm=True
    )
    return transformers.Trainer(model, arguments, train_dataset=ROWS, **options)


@pytest.mark.filterwarnings("error:Something set `lr`")
@pytest.mark.parametrize("with_lora", [False, True])
def test_one_line_gives_the_run_its_length_logs_its_rate_and_resumes(with_lora, tmp_path):
    def run(num_steps=None, resume=None):
        model, rates = classifier(with_lora), []
        optimizer = Pretrained(model, num_steps)
        optimizer.register_step_post_hook(lambda x, *_: rates.append(x.metrics()["rate"]))
        callbacks = [lopt.torch.TrainerCallback()]
        trainer_for(model, tmp_path, optimizers=(optimizer, None), callbacks=callbacks).train(
            resume
        )
        return flat(model), rates

    expected, rates = run(NUM_STEPS)
    assert torch.equal(run()[0], expected) and len(rates) == NUM_STEPS
    logs = json.loads((tmp_path / "checkpoint-9" / "trainer_state.json").read_text())["log_history"]
    assert [x["learning_rate"] for x in logs] == rates and rates[-1] < max(rates) / 3
    assert torch.equal(run(resume=tmp_path / "checkpoint-4")[0], expected)


def test_an_optimizer_that_the_trainer_makes_knows_the_embeddings(tmp_path):
    made = {"optimizer_cls_and_kwargs": (Pretrained, {})}
    model, callbacks = classifier(False), [lopt.torch.TrainerCallback()]
    (trainer := trainer_for(model, tmp_path, callbacks=callbacks, **made)).train()
    optimizer = trainer.optimizer.optimizer
    assert optimizer.summary().count("1 table of") == 3
    assert optimizer.param_groups[0]["timetable"]["end"] == NUM_STEPS


def test_the_callback_refuses_another_optimizer(tmp_path):
    trainer = trainer_for(classifier(False), tmp_path, callbacks=[lopt.torch.TrainerCallback()])
    with pytest.raises(ValueError, match="the Trainer has a AdamW"):
        trainer.train()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_trains_and_resumes_as_a_plain_loop_does(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network(device="cpu")

        def training_step(self, batch):
            return loss_of(self.network, self.global_step)

        def configure_optimizers(self):
            return Pretrained(self, self.trainer.estimated_stepping_batches)

    def fit(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, callbacks=[saver], **quiet
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader(range(8)), ckpt_path=checkpoint)
        return flat(module)

    plain = network(device="cpu")
    train(plain, Pretrained(plain, 12), range(12))
    assert torch.equal(fit(), flat(plain))
    assert torch.equal(fit(tmp_path / "epoch=0.ckpt"), flat(plain))
