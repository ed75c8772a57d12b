from delta_hpc.commands.cli import main

main()
