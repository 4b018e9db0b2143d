from torchlens.cli import main

main()
