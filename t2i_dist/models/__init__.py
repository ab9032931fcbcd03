"""Plain `nn.Module`s. Images are [B, C, H, W] in channels-last memory."""
