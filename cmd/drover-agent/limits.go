package main

import (
	"github.com/spf13/cobra"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/settings"
	"drover.dev/drover/transfer"
)

func addLimitFlags(command *cobra.Command, limits *v1alpha1.MigrationLimits) {
	limits.Outgoing, limits.Incoming = 2, 2
	flags := command.PersistentFlags()
	flags.Var((*settings.Count)(&limits.Outgoing), "max-outgoing", "how many pods may move live from this node at once, or 0 for any number")
	flags.Var((*settings.Count)(&limits.Incoming), "max-incoming", "how many pods may move live to this node at once, or 0 for any number")
	flags.Var(settings.Bytes{Value: &limits.Bandwidth, Least: transfer.MinBandwidth}, "bandwidth",
		"the bytes a second that this node sends for all running pods together, such as 100Mi, or 0 for no limit")
	flags.Var(settings.Bytes{Value: &limits.StagingBytes, Least: 1 << 20}, "staging-limit",
		"the space that all arriving pods may take together, such as 64Gi, or 0 for all that is free")
}
