from delta_hpc.cli import main

main()
