{"optimizer": {"lr": 0.01}, "train": {"batch_size": 8, "steps": 12, "eval_every": 4}, "execution": {"mesh": {"data": 1}}, "data": {"path": "signs.npz"}}
