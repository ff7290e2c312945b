"""Try files with the readers that users call and with our decoders: for scan, replay and doctor."""
