# Muon for the decoder's matrices, and AdamW for the rest, which includes a mixture's stacked experts.
# Paste it at the end of nanogrpo/trainer.py.
def build_optimizers(policy: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    trained = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    matrices = [trained.pop(name) for name in list(trained) if ".layers." in name and trained[name].ndim == 2]
    muon = torch.optim.Muon(matrices, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw")
    return [muon, build_adamw(list(trained.values()), config)] if trained else [muon]
