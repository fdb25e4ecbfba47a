"""LSTM, GRU and plain RNN layers."""
