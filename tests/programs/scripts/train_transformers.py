import transformers
from support.frameworks import Pictures, numbers, report, written_pictures

seen = []
config = transformers.ViTConfig(
    image_size=16, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)
model = transformers.ViTForImageClassification(config)
model.register_forward_pre_hook(lambda _, __, batch: seen.extend(numbers(batch)), with_kwargs=True)
arguments = transformers.TrainingArguments(
    "output", use_cpu=True, num_train_epochs=1, dataloader_num_workers=1, report_to="none"
)
transformers.Trainer(model, arguments, train_dataset=Pictures(written_pictures())).train()
report(seen)
