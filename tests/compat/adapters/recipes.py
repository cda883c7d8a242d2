"""Ordinary training code: what the kernel runs first, and then a cell. Each trains `model`.

The tests run it through `%%ddp`, and reference.py runs the same text under plain torchrun.
It suits CPU and GPU ranks, two or four.
"""

from textwrap import dedent
from typing import NamedTuple


class Recipe(NamedTuple):
    setup: str
    cell: str


def recipe(*texts):
    *setup, cell = map(dedent, texts)
    return Recipe("".join(setup), cell)


DATA = """
    torch.manual_seed(0)
    x, y = torch.randn(32, 3), torch.randn(32, 1)
    data = torch.utils.data.TensorDataset(x, y)
    mse = nn.functional.mse_loss
    def loss_on(net, first, stride):
        return mse(net(x[first::stride].to(device)), y[first::stride].to(device))
"""
# Five rows do not split evenly over the ranks, and the last layer's one row leaves a rank empty.
MLP = """
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
"""
LIGHTNING_MODULE = """
    class Net(L.LightningModule):
        def __init__(self, lr=0.05):
            super().__init__()
            self.save_hyperparameters()
            self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        def forward(self, x):
            return self.layers(x)
        def training_step(self, batch):
            return mse(self(batch[0]), batch[1])
        def validation_step(self, batch):
            self.log("val_loss", mse(self(batch[0]), batch[1]), sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.lr)
    model = Net()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
"""
LIGHTNING_FIT = """
    trainer = L.Trainer(
        accelerator=device.type, devices=world_size, strategy="ddp", max_epochs=2, **quiet
    )
    trainer.fit(model, DataLoader(data, batch_size=4))
"""
LANGUAGE_MODEL = """
    from datasets import Dataset as Table
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import (
        DataCollatorForLanguageModeling, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast,
        Trainer, TrainingArguments,
    )
    words = ["<pad>", *"abcdefg"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    texts = [" ".join(words[1 + i * j % 7] for j in range(3 + i % 4)) for i in range(16)]
    table = Table.from_dict({"text": texts}).map(
        lambda row: tokenizer(row["text"]), remove_columns="text"
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(
        vocab_size=8, n_positions=8, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    ))
    options = dict(
        output_dir="hf", max_steps=3, per_device_train_batch_size=2, learning_rate=0.01,
        save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
    )
"""
TRAINER = """
    args = TrainingArguments(**options)
    trainer = Trainer(model, args, train_dataset=table, data_collator=collator)
    trainer.train();
"""

# On a GPU, TRL downloads compiled kernels.
CPU_ONLY = {"sft_lora"}
RECIPES = {
    "lightning": recipe("import lightning as L", DATA, LIGHTNING_MODULE, LIGHTNING_FIT),
    "pytorch_lightning": recipe(
        "import pytorch_lightning as L", DATA, LIGHTNING_MODULE, LIGHTNING_FIT
    ),
    "fabric": recipe(
        "import lightning as L",
        DATA,
        MLP,
        """
        opt = torch.optim.Adam(model.parameters(), 0.05)
        loader = DataLoader(data, batch_size=4)
        """,
        """
        fabric = L.Fabric(accelerator=device.type, devices=world_size, strategy="ddp")
        fabric.launch()
        model, opt = fabric.setup(model, opt)
        loader = fabric.setup_dataloaders(loader)
        for a, b in loader:
            opt.zero_grad(); fabric.backward(mse(model(a), b)); opt.step()
        """,
    ),
    "accelerate": recipe(
        DATA,
        MLP,
        """
        opt = torch.optim.Adam(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.StepLR(opt, 2, 0.9)
        loader = DataLoader(data, batch_size=4)
        precision = "no"
        """,
        """
        from accelerate import Accelerator
        accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
        model, opt, loader, schedule = accelerator.prepare(model, opt, loader, schedule)
        def epoch():
            for a, b in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(mse(model(a), b))
                    opt.step(); schedule.step(); opt.zero_grad()
        epoch()
        """,
    ),
    "trainer": recipe(LANGUAGE_MODEL, TRAINER),
    "lora": recipe(
        LANGUAGE_MODEL,
        """
        from peft import LoraConfig, get_peft_model
        lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(model, lora)
        """,
        TRAINER,
    ),
    "sft_lora": recipe(
        LANGUAGE_MODEL,
        """
        from peft import LoraConfig, get_peft_model
        from trl import SFTConfig, SFTTrainer
        tokenizer.eos_token = "<pad>"
        lora = LoraConfig(
            r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
        )
        model, raw = get_peft_model(model, lora), Table.from_dict({"text": texts})
        """,
        """
        args = SFTConfig(**options, bf16=False, max_length=8, gradient_checkpointing=False)
        trainer = SFTTrainer(model, args, train_dataset=raw, processing_class=tokenizer)
        trainer.train();
        """,
    ),
    "sentence_transformers": recipe(
        LANGUAGE_MODEL,
        """
        import sentence_transformers as st
        from sentence_transformers.sentence_transformer import losses, modules
        model = st.SentenceTransformer(
            modules=[modules.StaticEmbedding(core, embedding_dim=4)], device="cpu"
        )
        pairs = Table.from_dict({"anchor": texts, "positive": texts[::-1]})
        """,
        """
        args = st.SentenceTransformerTrainingArguments(**options)
        loss = losses.MultipleNegativesRankingLoss(model)
        trainer = st.SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=loss)
        trainer.train();
        """,
    ),
    "fsdp": recipe(
        DATA,
        MLP,
        """
        from torch.distributed.fsdp import fully_shard
        fully_shard(model[0]); fully_shard(model)
        opt = torch.optim.Adam(model.parameters(), 0.05)
        def step():
            opt.zero_grad(); loss_on(model, rank, world_size).backward(); opt.step()
        for _ in range(3): step()
        """,
    ),
    "tensor_parallel": recipe(
        DATA,
        """
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        """,
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import (
            ColwiseParallel, RowwiseParallel, parallelize_module,
        )
        mesh = init_device_mesh(device.type, (world_size,))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        opt = torch.optim.SGD(model.parameters(), 0.1)
        def step():
            opt.zero_grad(); loss_on(model, 0, 1).backward(); opt.step()
        for _ in range(3): step()
        """,
    ),
    "zero": recipe(
        DATA,
        MLP,
        """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        ddp = DDP(model.to(device))
        opt = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=0.05)
        def step():
            opt.zero_grad(); loss_on(ddp, rank, world_size).backward(); opt.step()
        for _ in range(3): step()
        """,
    ),
    "compile": recipe(
        DATA,
        MLP,
        """
        model = torch.compile(DDP(model.to(device)), backend="aot_eager")
        opt = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            opt.zero_grad(); loss_on(model, rank, world_size).backward(); opt.step()
        """,
    ),
    "no_sync": recipe(
        DATA,
        MLP,
        """
        ddp = DDP(model.to(device))
        opt = torch.optim.SGD(ddp.parameters(), 0.1)
        for _ in range(2):
            with ddp.no_sync():
                loss_on(ddp, rank, 2 * world_size).backward()
            loss_on(ddp, world_size + rank, 2 * world_size).backward()
            opt.step(); opt.zero_grad()
        """,
    ),
    "join": recipe(
        DATA,
        MLP,
        """
        ddp = DDP(model.to(device))
        opt = torch.optim.SGD(ddp.parameters(), 0.1)
        with ddp.join():
            for _ in range(2 + 2 * rank):
                opt.zero_grad(); loss_on(ddp, rank, world_size).backward(); opt.step()
        """,
    ),
    "subgroup": recipe(
        DATA,
        MLP,
        """
        group = dist.new_group(list(range(world_size)))
        ddp = DDP(model.to(device), process_group=group)
        opt = torch.optim.SGD(ddp.parameters(), 0.1)
        def step():
            opt.zero_grad(); loss_on(ddp, rank, world_size).backward(); opt.step()
        for _ in range(3): step()
        """,
    ),
}
