"""What attempts do with their GPUs, processors and memory, and the rules that follow from that."""
