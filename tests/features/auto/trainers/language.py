"""What the notebooks that tune a language model begin with."""

import datasets
import peft
import tokenizers
import transformers as hf

INPUTS = ["input_ids", "attention_mask"]
WORDS = ["<pad>", "<eos>", *"abcdefgh"]
inner = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>")
)
inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")
tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = INPUTS
config = hf.LlamaConfig(
    vocab_size=len(WORDS),
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    pad_token_id=0,
    eos_token_id=1,
    initializer_range=0.2,
)
hf.LlamaForCausalLM(config).save_pretrained("base")
tokenizer.save_pretrained("base")
texts = [" ".join(WORDS[2 + (n * at + n) % 8] for at in range(3 + n % 5)) for n in range(16)]
data = datasets.Dataset.from_dict({"text": texts})
lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
SETTINGS = {"output_dir": "out", "max_steps": 3, "logging_steps": 1, "learning_rate": 0.05}
SETTINGS |= {"adam_epsilon": 1e-3, "bf16": False, "report_to": []}
