"""Does a converted model or an engine still give the stock model's answers?

`stock_model` and `candidates` run the models, `match` pairs their detections, `rules` judges the pairs, `labels` and
`accuracy` add mAP, and `result` and `report` tell of it all. `verify` ties them together.
"""
