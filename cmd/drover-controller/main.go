// Command drover-controller carries out PodMigrations and NodeDrains against the Kubernetes API.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"drover.dev/drover/controller"
	"drover.dev/drover/controller/eviction"
	"drover.dev/drover/controller/migration"
	"drover.dev/drover/controller/snapshot"
	"drover.dev/drover/internal/settings"
	"drover.dev/drover/internal/version"
	"drover.dev/drover/transfer/store"
	_ "drover.dev/drover/transfer/store/drivers"
)

func main() {
	options := controller.Options{Limits: migration.Limits{AtOnce: 20, PerMinute: 600, PerMinuteFromANode: 120}}
	flag.StringVar(&options.Namespace, "namespace", "drover-system", "namespace of the leader election lease")
	options.KeepFinished = 24 * time.Hour
	flag.Var((*settings.Period)(&options.KeepFinished), "keep-finished", "how long a PodMigration stays after its end, or 0 for ever")
	flag.StringVar(&options.HealthAddress, "health-address", ":8081", "address of /healthz and /readyz, or 0 for none")
	flag.StringVar(&options.MetricsAddress, "metrics-address", ":8080", "address of /metrics, or 0 for none")
	flag.Var((*settings.Count)(&options.Limits.AtOnce), "max-migrations", "how many pods may move live at once in the cluster, or 0 for any number")
	flag.Var((*settings.Count)(&options.Limits.PerMinute), "moves-per-minute", "how many moves may begin in the cluster in a minute, or 0 for any number")
	flag.Var((*settings.Count)(&options.Limits.PerMinuteFromANode), "node-moves-per-minute", "how many moves may begin on one node in a minute, or 0 for any number")
	flag.IntVar(&options.WebhookPort, "webhook-port", 9443, "port of the admission webhooks, or 0 for none")
	flag.DurationVar(&options.Evictions.Stall, "eviction-stall", 2*time.Minute, "how long an eviction or a drain waits for a move that makes no progress")
	flag.DurationVar(&options.Evictions.Timeout, "eviction-timeout", 0, "how long an eviction waits for any move, with its time in the queue, or 0 for as long as that makes progress")
	options.Evictions.Restarters = eviction.DefaultRestarters()
	flag.Var(&options.Evictions.Restarters, "restart-requesters", "users, with commas and * for any text, whose evictions go ahead because they mean a restart or a resize")
	flag.DurationVar(&options.Evictions.CoolDown, "cool-down", time.Minute, "how long a pod stays where it has moved before an eviction moves it again")
	flag.StringVar(&options.Store, "snapshot-store", "", "URL of the store for snapshots: file:///PATH, s3://BUCKET, gs://BUCKET or azblob://CONTAINER")
	options.Retention = snapshot.Retention{Count: 3, Age: 30 * 24 * time.Hour}
	flag.Var((*settings.Count)(&options.Retention.Count), "keep-snapshots", "how many snapshots of a pod are kept, or 0 for any number")
	flag.Var((*settings.Period)(&options.Retention.Age), "keep-snapshots-for", "how long a snapshot is kept, or 0 for ever; that of a suspended pod always is")
	flag.Parse()

	logger := logr.FromSlogHandler(slog.NewJSONHandler(os.Stderr, nil))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	logger.Info("Starting", "version", version.Version)
	if err := run(options); err != nil {
		logger.Error(err, "Stopped")
		os.Exit(1)
	}
}

func run(options controller.Options) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if e := options.Evictions; e.Stall < time.Second || e.Timeout != 0 && e.Timeout < time.Second || e.CoolDown < 0 {
		return errors.New("--eviction-stall must be at least 1s, --eviction-timeout that or 0, and --cool-down not negative")
	}
	if options.Store = strings.TrimSpace(options.Store); options.Store != "" {
		if err := store.CheckURL(options.Store); err != nil {
			return fmt.Errorf("--snapshot-store: %w", err)
		}
	}
	cluster, err := config.GetConfig()
	if err != nil {
		return err
	}
	return controller.Run(signals.SetupSignalHandler(), cluster, options)
}
