"""Where counterfactual tables come from."""
