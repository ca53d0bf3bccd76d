from marl_baselines.cli import main

raise SystemExit(main())
