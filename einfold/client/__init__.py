"""The SDK. Each operation is written once, without I/O, and two small drivers carry it out."""
