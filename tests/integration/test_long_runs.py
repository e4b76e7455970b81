"""Whole training runs."""

import copy
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.integration.common import counting, is_compiled
from tests.support.harness import optimized

pytestmark = pytest.mark.sweep


def test_a_hugging_face_trainer_follows_eager_saves_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=50, **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    start = transformers.BertForSequenceClassification(config)
    texts = [torch.randint(1, 50, (int(length),)) for length in torch.randint(4, 20, (46,))]
    data = [{"input_ids": text, "labels": int(text[0] % 2)} for text in texts]

    def collate(rows):
        tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        labels = torch.tensor([row["labels"] for row in rows])
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}

    def train(model, folder, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=12,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=1e-3,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=6,
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate, data, data[:12])
        trainer.train(resume_from_checkpoint=resume)
        return [entry[name] for entry in trainer.state.log_history for name in ("loss", "eval_loss") if name in entry]

    plain, ours, resumed = copy.deepcopy(start), optimized(copy.deepcopy(start)), optimized(copy.deepcopy(start))
    expected = train(plain, "eager")
    assert len(expected) == 14
    assert train(ours, "ours") == pytest.approx(expected, rel=1e-4)
    assert train(resumed, "resumed", str(tmp_path / "ours" / "checkpoint-6")) == pytest.approx(expected, rel=1e-4)
    assert is_compiled(ours) and is_compiled(resumed)

    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours" / "checkpoint-12")
    assert type(loaded) is type(start)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)
    batch = collate(data[:5])
    torch.testing.assert_close(loaded(**batch).logits, plain.eval()(**batch).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_ten_thousand_steps_with_twenty_shapes():
    layers = nn.Linear(16, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 4)
    model = optimized(nn.Sequential(*layers))
    builds, optimizer = counting(model), torch.optim.AdamW(model.parameters())
    # The larger half have intermediates that come from the memory pool.
    shapes = [(batch, length, 16) for batch in (2, 3, 8, 12) for length in (5, 17, 33, 40, 64)]
    resident = []
    for number, choice in enumerate(torch.randint(len(shapes), (10_000,)).tolist(), 1):
        model(torch.randn(shapes[choice])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if number % 1000 == 0:
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20)
    print("MiB resident every 1,000 steps:", *(f"{size:.1f}" for size in resident))
    assert len(builds) <= 3 and max(resident) - resident[0] < 4
