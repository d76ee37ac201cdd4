package pack

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"

	"drover.dev/drover/hack/lab/cache"
)

func TestDebianVersionsSortAsReleasesCame(t *testing.T) {
	versions := []string{"0123abc-dirty", "v1.2.0-rc.1", "v1.2.0-rc.1-3-gabcdef0", "v1.2.0", "v1.2.0-9-gabcdef0", "v1.2.0-10-g0123abc-dirty", "v1.10.0"}
	for i := range versions[1:] {
		older, newer := Release{Version: versions[i]}.debianVersion(), Release{Version: versions[i+1]}.debianVersion()
		assert.NoError(t, exec.Command("dpkg", "--compare-versions", older, "lt", newer).Run(), "%s before %s", older, newer)
	}
}

type objects map[string]map[string]any

func decode(t *testing.T, text []byte) objects {
	all := objects{}
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); ; {
		var object unstructured.Unstructured
		if err := decoder.Decode(&object.Object); errors.Is(err, io.EOF) {
			return all
		} else if require.NoError(t, err); object.Object != nil {
			unstructured.RemoveNestedField(object.Object, "metadata", "annotations", "helm.sh/resource-policy")
			all[object.GetKind()+"/"+object.GetName()] = object.Object
		}
	}
}

func testRelease(t *testing.T) (release Release, render func(args ...string) ([]byte, error)) {
	release = Release{Checkout: "../../..", Out: t.TempDir(), Version: "v1.2.3", Registry: "registry.example/ops"}
	require.NoError(t, errors.Join(release.WriteChart(), release.WriteManifest()))
	helm, err := cache.Helm(t.Context())
	require.NoError(t, err)
	return release, func(args ...string) ([]byte, error) {
		return exec.Command(helm, append([]string{"template", "drover", release.out(Chart)}, args...)...).CombinedOutput()
	}
}

func TestTheChartAndTheManifestInstallTheSame(t *testing.T) {
	release, render := testRelease(t)
	chart, err := render()
	require.NoError(t, err, "%s", chart)
	manifest, err := os.ReadFile(release.out(Manifest))
	require.NoError(t, err)
	assert.Contains(t, string(manifest), "image: registry.example/ops/drover-installer:1.2.3")
	assert.Contains(t, decode(t, chart), "CustomResourceDefinition/podmigrations.drover.dev")
	assert.Equal(t, decode(t, manifest), decode(t, chart))
}

func TestTheChartsValues(t *testing.T) {
	_, render := testRelease(t)
	values := filepath.Join(t.TempDir(), "values.yaml")
	require.NoError(t, os.WriteFile(values, []byte(`installer: {settings: {bandwidth: 200000000, staging-dir: "/a $(b): c"}}`), 0o600))
	text, err := render("--values", values, "--namespace=drover-system", "--set=kubeletCheckpoint=false,controller.replicas=2,controller.settings.max-migrations=0")
	require.NoError(t, err, "%s", text)
	all := decode(t, text)
	installer, _ := json.Marshal(all["DaemonSet/drover-installer"])
	assert.Contains(t, string(installer), `"--reset","--bandwidth=200000000","--staging-dir=/a $$(b): c"]`)
	assert.Regexp(t, `replicas:2 .*--max-migrations=0`, fmt.Sprint(all["Deployment/drover-controller"]))
	assert.NotContains(t, all, "Namespace/drover-system")
	assert.NotContains(t, all, "ClusterRole/drover-kubelet-checkpoint")

	text, err = render("--set=installer.enable=false")
	require.Error(t, err)
	assert.Contains(t, string(text), "'enable' not allowed")
}
