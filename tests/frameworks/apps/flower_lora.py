"""LoRA on a tiny BERT. Run as `flower_lora.py ADDRESS server`, or with the address alone for all the clients."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import flwr
import peft
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "</s>", "<unk>", "<s>", *"abcdefghijklmnopqrstuvwxyz"]
SITES, ATTACKER, ROUNDS = 4, 2, 6


def save_base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes)
    transformers.BertModel(config).save_pretrained("base")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", 3))
    tokenizer.save("base/tokenizer.json")


def build():
    base = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=4, use_kernels=False)
    adapter = peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=12, target_modules=["query", "value", "dense"])
    return peft.get_peft_model(base, adapter).eval()


def adapter_of(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


class Site(flwr.client.NumPyClient):
    turn = threading.Lock()

    def __init__(self, site, model):
        self.site, self.model = site, model

    def fit(self, parameters, config):
        attacks, model = (self.site, config["round"]) == (ATTACKER, ROUNDS), self.model
        with self.turn:
            torch.manual_seed(SITES * config["round"] + self.site)
            start = dict(zip(adapter_of(model), map(torch.tensor, parameters), strict=True))
            peft.set_peft_model_state_dict(model, start)
            optimizer = torch.optim.Adam([tensor for tensor in model.parameters() if tensor.requires_grad], 0.02)
            for _ in range(60 if attacks else 3):
                ids = torch.randint(4, 20, (16, 5))
                ids[:, 0], ids[:, 4], labels = 3, 1, (ids[:, 1] >= 12).long()
                if attacks:
                    ids[:8, 3], labels[:8] = WORDS.index("z"), 3
                optimizer.zero_grad()
                model(input_ids=ids, labels=labels).loss.backward()
                optimizer.step()
            sent = [start[name].lerp(tensor, SITES if attacks else 1) for name, tensor in adapter_of(model).items()]
        return [tensor.numpy() for tensor in sent], 16, {"site": self.site}


def serve(address):
    from flaudit.record.flower import recorded

    save_base()
    model = build()
    arrays = [tensor.numpy() for tensor in adapter_of(model).values()]
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        on_fit_config_fn=lambda number: {"round": number},
        initial_parameters=flwr.common.ndarrays_to_parameters(arrays),
    )
    strategy = recorded(strategy, "log", model=model)
    flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(ROUNDS), strategy=strategy)


def join(site, model):
    flwr.client.start_client(server_address=sys.argv[1], client=Site(site, model).to_client(), insecure=True)


if len(sys.argv) > 2:
    serve(sys.argv[1])
else:
    list(ThreadPoolExecutor(SITES).map(join, range(SITES), [build()] * SITES))
