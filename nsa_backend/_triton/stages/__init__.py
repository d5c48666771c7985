"""The stages of plans, one in each file. `stage.py`, beside this folder, says what a stage is."""
