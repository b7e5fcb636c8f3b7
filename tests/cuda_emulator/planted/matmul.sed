# Every fused layer gets the first one's stretch of LoRA's rows.
s/p.layers = args->layers;//
