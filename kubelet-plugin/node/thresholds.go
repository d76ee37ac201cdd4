package node

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"
)

// signal is something that the kubelet evicts pods for a lack of.
type signal string

const (
	memoryAvailable signal = "memory.available"
	nodeBytes       signal = "nodefs.available"
	nodeInodes      signal = "nodefs.inodesFree"
	imageBytes      signal = "imagefs.available"
	imageInodes     signal = "imagefs.inodesFree"
)

// thresholds are the kubelet's, under the names in its configuration. Each is a quantity or a percentage.
type thresholds struct {
	Hard          map[signal]string `json:"evictionHard"`
	Soft          map[signal]string `json:"evictionSoft"`
	MergeDefaults bool              `json:"mergeDefaultEvictionSettings"`
}

func defaultThresholds() thresholds {
	return thresholds{Hard: map[signal]string{memoryAvailable: "100Mi", nodeBytes: "10%", nodeInodes: "5%", imageBytes: "15%", imageInodes: "5%"}}
}

// floor is the amount below which the kubelet reports pressure.
func (t thresholds) floor(of signal, capacity int64) int64 {
	return max(amount(t.Hard[of], capacity), amount(t.Soft[of], capacity))
}

// amount is 0 for what the kubelet takes as no threshold, or would not have started with.
func amount(text string, capacity int64) int64 {
	if number, relative := strings.CutSuffix(text, "%"); relative && text != "100%" {
		percent, _ := strconv.ParseFloat(number, 64)
		return int64(float64(capacity) * percent / 100)
	}
	quantity, _ := resource.ParseQuantity(text)
	return quantity.Value()
}

// thresholds reads what the running kubelet was started with. Its /configz would need a right that nodes lack.
func (k Kubelet) thresholds() (thresholds, error) {
	args, locate, err := k.commandLine()
	if err != nil {
		return thresholds{}, err
	}
	return readThresholds(args, locate)
}

// readThresholds follows the kubelet's order: its file, its defaults, its drop-ins and its flags.
func readThresholds(args []string, locate func(path string) string) (t thresholds, err error) {
	flags := pflag.NewFlagSet("kubelet", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	file, dropIns := flags.String("config", "", ""), flags.String("config-dir", "", "")
	hard, soft := flags.StringArray("eviction-hard", nil, ""), flags.StringArray("eviction-soft", nil, "")
	if err := flags.Parse(args); err != nil {
		return t, fmt.Errorf("read the kubelet's flags: %w", err)
	}
	if *file != "" {
		if err := t.merge(locate(*file)); err != nil {
			return t, err
		}
	}
	if own := t.Hard; own == nil || t.MergeDefaults {
		t.Hard = defaultThresholds().Hard
		maps.Copy(t.Hard, own)
	}
	if *dropIns != "" {
		err = filepath.WalkDir(locate(*dropIns), func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || filepath.Ext(path) != ".conf" {
				return err
			}
			return t.merge(path)
		})
	}
	t.Hard, t.Soft = overridden(t.Hard, *hard), overridden(t.Soft, *soft)
	return t, err
}

// merge keeps the signals that the file does not name.
func (t *thresholds) merge(path string) error {
	text, err := os.ReadFile(path)
	if err == nil {
		err = yaml.Unmarshal(text, t)
	}
	if err != nil {
		return fmt.Errorf("read the kubelet's configuration: %w", err)
	}
	return nil
}

// overridden returns what the uses of a flag say, as in "nodefs.available<10%,memory.available<1Gi", if it has any.
func overridden(configured map[signal]string, uses []string) map[signal]string {
	if len(uses) == 0 {
		return configured
	}
	given := map[signal]string{}
	for pair := range strings.SplitSeq(strings.Join(uses, ","), ",") {
		name, value, _ := strings.Cut(pair, "<")
		given[signal(strings.TrimSpace(name))] = strings.TrimSpace(value)
	}
	return given
}
