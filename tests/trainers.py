"""TRL's trainers around a given model, on random words and with no download."""

import copy
import random

import datasets
import tokenizers
import transformers
import trl

WORDS = ["<end>", *(f"w{n}" for n in range(1, 96))]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ends = dict.fromkeys(["eos_token", "pad_token"], WORDS[0])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **ends)


def texts(lengths, count):
    """For each column, texts that are so many words long."""
    rng = random.Random(0)

    def text(length):
        return "".join(f"{word} " for word in rng.choices(WORDS[1:], k=length))

    return datasets.Dataset.from_dict(
        {k: [text(n) for _ in range(count)] for k, n in lengths.items()}
    )


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def trainer(kind, model, folder, sequences=4, length=16, **settings):
    """It takes one step, on so many sequences of about that length."""
    settings = {"max_steps": 1, "report_to": [], "save_strategy": "no", "bf16": False} | settings
    settings |= {"use_cpu": model.device.type == "cpu", "disable_tqdm": True}
    prompt, rest, options = length // 4, length - length // 4 - 1, {}
    if kind == "SFT":
        data = texts({"prompt": prompt, "completion": rest}, sequences)
        settings |= {"max_length": length}
    elif kind == "DPO":
        data = texts(
            {"prompt": prompt, "chosen": rest, "rejected": rest}, sequences := sequences // 2
        )
        settings, options = settings | {"max_length": length}, {"ref_model": copy.deepcopy(model)}
    else:
        data, options = texts({"prompt": prompt}, sequences), {"reward_funcs": reward}
        settings |= {"num_generations": 2, "max_completion_length": length - prompt}
    arguments = getattr(trl, f"{kind}Config")(
        folder, per_device_train_batch_size=sequences, **settings
    )
    return getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **options
    )
