package replacement

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"drover.dev/drover/api/v1alpha1"
)

func TestAReplacementFitsTheTemplateOfANodeThatItAvoids(t *testing.T) {
	nodes := map[string]*corev1.Node{}
	for name, zone := range map[string]string{"node1": "east", "sibling": "east", "far": "west", "free": "east"} {
		nodes[name] = &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{
			v1alpha1.LabelNode: name, corev1.LabelHostname: name + ".internal", corev1.LabelTopologyZone: zone, "zone": "a",
		}}}
	}
	templateOf := func(name string) *corev1.Node {
		template := nodes[name].DeepCopy()
		template.Name, template.Labels[corev1.LabelHostname] = "template", "template"
		return template
	}
	for _, own := range []*corev1.Affinity{nil, sourcePod().Spec.Affinity} {
		source := sourcePod()
		source.Spec.Affinity = own
		pod := Live(migration("a", ""), source, Origin{}, []string{"sibling", "far"})
		asked := AsAsked(pod)
		AdmitTemplates(pod, "node1", nodes)
		fits := func(node *corev1.Node) bool {
			fits, err := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node)
			require.NoError(t, err)
			return fits
		}
		for name, node := range nodes {
			assert.Equal(t, name == "free", fits(node), name)
			assert.Equal(t, name != "far", fits(templateOf(name)), "the template of %s", name)
		}
		other := templateOf("node1")
		other.Labels["zone"] = "b"
		assert.Equal(t, own == nil, fits(other), "the pod's own terms hold")
		assert.True(t, Avoids(pod, "sibling"))
		assert.Equal(t, asked, AsAsked(pod), "the next move starts from the pod's own terms")
	}
}
