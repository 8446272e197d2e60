"""BERT, classifying padded batches."""

import torch
from transformers import BertConfig, BertForSequenceClassification

torch.manual_seed(0)
config = BertConfig(num_hidden_layers=4, hidden_size=256, num_attention_heads=4, intermediate_size=1024)
model = BertForSequenceClassification(config).eval()

for _batch in range(5000):
    tokens = torch.randint(config.vocab_size, (4, 128))
    mask = torch.arange(128) < torch.randint(40, 128, (4, 1))
    with torch.inference_mode():
        classes = model(tokens, attention_mask=mask.long()).logits.argmax(-1).tolist()
