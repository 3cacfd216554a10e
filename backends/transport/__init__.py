"""What the backends share: reaching a server by a deadline, saying why that failed, and keeping watches."""
